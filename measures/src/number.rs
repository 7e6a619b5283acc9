//! Numbers that may be infinite or NaN, in JSON and in sentences.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

/// JSON has no infinity, so what is not finite is written as `"inf"`, `"-inf"` or `"nan"`.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd, Serialize, Deserialize)]
pub struct Number(#[serde(with = "driftscope_graph::maybe_infinite")] pub f64);

impl JsonSchema for Number {
    fn schema_name() -> Cow<'static, str> {
        "Number".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "anyOf": [{ "type": "number" }, { "enum": ["inf", "-inf", "nan"] }] })
    }
}

/// Three significant digits, or all of a whole part up to ten million.
pub fn figure(value: f64) -> String {
    let trimmed = |text: String| {
        if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.').to_owned() } else { text }
    };
    match value.abs() {
        magnitude if !magnitude.is_finite() || magnitude == 0.0 => (value + 0.0).to_string(),
        magnitude if (1e-3..1e7).contains(&magnitude) => {
            trimmed(format!("{value:.*}", (2 - magnitude.log10().floor() as i32).max(0) as usize))
        }
        _ => format!("{value:.2e}")
            .split_once('e')
            .map(|(digits, power)| format!("{}e{power}", trimmed(digits.to_owned())))
            .unwrap_or_default(),
    }
}

/// Rounded down, so that only all of it is 100%.
pub fn percent(share: f64) -> String {
    format!("{}%", (1000.0 * share + 1e-9).floor() / 10.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_are_short() {
        let shown = [469_225.3, -0.012_345, 1e-12, -3.402_8e38, 20.0, -0.0, f64::NEG_INFINITY].map(figure);
        assert_eq!(shown, ["469225", "-0.0123", "1e-12", "-3.4e38", "20", "0", "-inf"]);
    }

    #[test]
    fn numbers_that_are_not_finite_are_strings() {
        let numbers = [1.5, f64::INFINITY, f64::NEG_INFINITY, f64::NAN].map(Number);
        let json = serde_json::to_string(&numbers).unwrap();
        assert_eq!(json, r#"[1.5,"inf","-inf","nan"]"#);
        assert_eq!(serde_json::from_str::<Vec<Number>>(&json).unwrap()[..3], numbers[..3]);
    }
}
