//! The `driftscope` command: arguments in, reports out.

mod arguments;
mod bars;

use std::io::{self, ErrorKind, Write};
use std::path::Path;
use std::process::ExitCode;

use arguments::{Arguments, Command};
use bars::Bars;
use clap::Parser;
use driftscope::{DiffOptions, RunOptions};
use driftscope_formats::write_atomically;
use driftscope_reports::{plain, terminal, write_csv, write_json};

/// Whether anything wrong was found.
type Outcome = Result<bool, Box<dyn std::error::Error + Send + Sync>>;

fn main() -> ExitCode {
    let Arguments { command, threads } = Arguments::parse();
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads.map_or(0, usize::from)).stack_size(16 << 20).build();
    // Work that starts inside the pool hands nothing over between threads for its many small steps.
    let outcome = pool.map_err(Into::into).and_then(|pool| {
        pool.install(|| match command {
            Command::Diff(arguments) => diff(arguments),
            Command::Run(arguments) => run(arguments),
            Command::Inspect(arguments) => inspect(arguments),
        })
    });
    match outcome {
        Ok(found_errors) => ExitCode::from(u8::from(found_errors)),
        Err(error) => {
            tell("error", &error.to_string());
            ExitCode::from(2)
        }
    }
}

fn tell(kind: &str, message: &str) {
    _ = writeln!(io::stderr(), "{kind}: {}", plain(message));
}

/// A reader that has seen enough, such as `head`, is no failure.
fn print(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
    let mut out = io::BufWriter::new(io::stdout().lock());
    write(&mut out)
        .and_then(|()| out.flush())
        .or_else(|error| if error.kind() == ErrorKind::BrokenPipe { Ok(()) } else { Err(error) })
}

fn diff(arguments: arguments::Diff) -> Outcome {
    if let Some(path) = arguments
        .table
        .as_ref()
        .filter(|path| !path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("csv")))
    {
        return Err(format!("{}: a table's name must end in .csv", path.display()).into());
    }
    let mut options = DiffOptions::new(arguments.baseline);
    (options.targets, options.setup, options.diagnose) =
        (arguments.targets, arguments.shared.into(), !arguments.no_diagnose);
    (options.candidate, options.mapping) = (arguments.candidate, arguments.mapping);
    let report = driftscope::diff(&options, &Bars::new())?;
    publish(&terminal(&report, arguments.all), arguments.json.as_deref(), |out| write_json(&report, out))?;
    arguments.table.map(|path| write_atomically(&path, |out| write_csv(&report, out))).transpose()?;
    Ok(report.has_errors())
}

fn run(arguments: arguments::Run) -> Outcome {
    let mut options = RunOptions::new(arguments.artifact, arguments.out);
    (options.target, options.setup, options.all) = (arguments.target, arguments.shared.into(), arguments.all);
    let summary = driftscope::run(&options, &Bars::new())?;
    summary.warnings.iter().for_each(|warning| tell("warning", warning));
    print(|out| summary.outputs.iter().try_for_each(|path| writeln!(out, "{}", plain(&path.to_string_lossy()))))?;
    Ok(false)
}

fn inspect(arguments: arguments::Inspect) -> Outcome {
    let inspection =
        driftscope::inspect(&arguments.artifact, &arguments.program.into(), arguments.instruction.as_deref())?;
    publish(&plain(&inspection.to_string()), arguments.json.as_deref(), |out| {
        writeln!(out, "{:#}", serde_json::json!(inspection))
    })?;
    Ok(false)
}

/// Prints the text and writes the JSON, or with `-` prints the JSON alone.
fn publish(
    text: &str,
    json: Option<&Path>,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    if json == Some(Path::new("-")) {
        return Ok(print(write)?);
    }
    print(|out| out.write_all(text.as_bytes()))?;
    Ok(json.map_or(Ok(()), |path| write_atomically(path, write))?)
}
