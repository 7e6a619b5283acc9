//! Progress bars on standard error, shown only in a terminal.

use driftscope::Progress;
use indicatif::{ProgressBar, ProgressStyle};

pub struct Bars(ProgressBar);

impl Bars {
    pub fn new() -> Self {
        Self(ProgressBar::no_length())
    }
}

impl Progress for Bars {
    fn start(&self, task: &str, steps: Option<usize>) {
        let template = if steps.is_some() {
            "{msg} {bar:30} {pos}/{len}, {elapsed}"
        } else {
            "{msg} {spinner} {pos} experiments, {elapsed}"
        };
        self.0.reset();
        self.0.set_style(ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar()));
        self.0.set_length(steps.unwrap_or(0) as u64);
        self.0.set_message(task.to_owned());
    }

    fn advance(&self) {
        self.0.inc(1);
    }
}

impl Drop for Bars {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}
