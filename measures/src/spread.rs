//! How much a figure in dB varies from sample to sample.

/// Above this, figures are float rounding, and their differences mean nothing.
const CEILING_DB: f64 = 80.0;

#[derive(Clone, Copy, Debug, Default)]
pub struct Scatter {
    count: f64,
    sum: f64,
    squares: f64,
}

impl Scatter {
    pub fn add(&mut self, db: f64) {
        if db > f64::NEG_INFINITY {
            let db = db.min(CEILING_DB);
            *self = Self { count: self.count + 1.0, sum: self.sum + db, squares: self.squares + db * db };
        }
    }

    /// The standard deviation, which one sample does not have.
    pub fn deviation(self) -> Option<f64> {
        (self.count > 1.0)
            .then(|| ((self.squares - self.sum * self.sum / self.count).max(0.0) / (self.count - 1.0)).sqrt())
    }
}
