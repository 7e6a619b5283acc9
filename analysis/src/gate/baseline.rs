//! The figures that a gate holds a model to, as they are stored.

use std::io::{self, Write};

use serde::{Deserialize, Serialize};

use crate::Number;
use crate::report::{Comparison, Finding, Fingerprint, Kind, Report, Role, Severity, TensorRow};

const VERSION: u32 = 1;
/// Above this, figures are float rounding and differ between CPUs.
const CEILING_DB: f64 = 80.0;

#[derive(Deserialize)]
pub struct GateBaseline {
    pub(super) errors: Vec<KnownError>,
    pub(super) comparisons: Vec<Stored>,
}

#[derive(Serialize, Deserialize)]
pub struct KnownError {
    pub kind: Kind,
    /// The key of the comparison that it concerns.
    pub comparison: String,
    pub module: String,
    pub op: String,
    pub node: String,
    /// At how many nodes it is. Early baselines do not have it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub nodes: Option<usize>,
}

#[derive(Deserialize)]
pub struct Stored {
    /// Its role, and its target if it has one.
    pub key: String,
    pub outputs: Vec<OutputFigures>,
    pub layers: Vec<Layer>,
}

#[derive(Serialize, Deserialize)]
pub struct OutputFigures {
    pub name: String,
    pub sqnr_db: Number,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kl: Option<Number>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub agreement: Option<Number>,
    /// Zero unless it is damaged. Early baselines do not have it, and their SQNR counts masks and padding.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub margin_db: Option<Number>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub spread_db: Option<Number>,
    /// To hold to such a baseline.
    #[serde(skip)]
    pub plain_sqnr_db: Number,
    #[serde(skip)]
    pub damage: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Layer {
    pub module: String,
    pub op: String,
    pub node: String,
    pub shape: Vec<usize>,
    pub sqnr_db: Number,
    pub local_sqnr_db: Number,
    #[serde(flatten)]
    pub fingerprint: Fingerprint,
}

/// To a tenth, so that a stored file changes only where something has happened.
pub(super) fn rounded(db: Number) -> Number {
    Number(if db.0.is_nan() { f64::NEG_INFINITY } else { (db.0.min(CEILING_DB) * 10.0).round() / 10.0 })
}

fn to_five_places(figure: Number) -> Number {
    Number((figure.0 * 1e5).round() / 1e5)
}

impl Comparison {
    /// What a gate calls it. A second artifact or a dump is known by its role alone, since files are renamed.
    #[doc(hidden)]
    pub fn key(&self) -> String {
        match self.role {
            Role::Artifact => "artifact".to_owned(),
            Role::Decode => "decode".to_owned(),
            role => {
                format!("{} {}", format!("{role:?}").to_lowercase(), self.target.as_ref().unwrap_or(&self.candidate))
            }
        }
    }
}

impl KnownError {
    /// A new export renames the nodes.
    pub fn is_like(&self, other: &Self) -> bool {
        (self.kind, &self.comparison, &self.module, &self.op)
            == (other.kind, &other.comparison, &other.module, &other.op)
    }

    pub fn of(finding: &Finding, report: &Report) -> Self {
        let own = report
            .comparisons
            .iter()
            .find(|comparison| comparison.target.is_none() && comparison.candidate == finding.target);
        let Finding { kind, module, op, node, .. } = finding.clone();
        Self {
            kind,
            comparison: own.map_or(finding.target.clone(), Comparison::key),
            module,
            op,
            node,
            nodes: Some(finding.nodes.len()),
        }
    }
}

impl GateBaseline {
    pub fn of(report: &Report) -> Self {
        let layer = |row: &TensorRow| {
            let TensorRow { module, op, node, shape, sqnr_db, local_sqnr_db, .. } = row.clone();
            let fingerprint = row.fingerprint.clone()?;
            Some(Layer {
                module,
                op,
                node,
                shape,
                sqnr_db: rounded(sqnr_db),
                local_sqnr_db: rounded(local_sqnr_db),
                fingerprint,
            })
        };
        let stage = |comparison: &Comparison| {
            let outputs = comparison.outputs.iter().map(|output| OutputFigures {
                name: output.name.clone(),
                sqnr_db: rounded(output.sqnr_db),
                kl: output.kl.filter(|_| output.is_logits).map(to_five_places),
                agreement: output.agreement.map(to_five_places),
                margin_db: output.margin_db.map(|margin| rounded(Number(margin.0.min(0.0)))),
                spread_db: output.spread_db.map(rounded),
                plain_sqnr_db: rounded(output.plain_sqnr_db.unwrap_or(output.sqnr_db)),
                damage: output.damage.clone(),
            });
            Stored {
                key: comparison.key(),
                outputs: outputs.collect(),
                layers: comparison.tensors.iter().filter_map(layer).collect(),
            }
        };
        let errors = report.findings.iter().filter(|finding| finding.severity == Severity::Error);
        Self {
            errors: errors.map(|finding| KnownError::of(finding, report)).collect(),
            comparisons: report.comparisons.iter().map(stage).collect(),
        }
    }

    pub fn parse(text: &str) -> Result<Self, String> {
        let (text, advice) = (text.trim_start_matches('\u{feff}'), "`gate --update` writes one");
        let whole: serde_json::Value =
            serde_json::from_str(text).map_err(|error| format!("expected a gate's baseline: {error}; {advice}"))?;
        match whole["gate_baseline"].as_u64() {
            Some(version) if version == u64::from(VERSION) => {
                serde_json::from_str(text).map_err(|error| format!("this baseline is damaged: {error}"))
            }
            Some(version) => {
                Err(format!("this is a baseline of version {version}, and this driftscope reads version {VERSION}"))
            }
            None => Err(format!("this JSON is not a gate's baseline; {advice}")),
        }
    }

    /// JSON with a line for each layer.
    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        fn lines(items: &[impl Serialize]) -> io::Result<String> {
            let lines = items.iter().map(|item| Ok(format!("\n  {}", serde_json::to_string(item)?)));
            Ok(format!("[{}\n]", lines.collect::<io::Result<Vec<_>>>()?.join(",")))
        }
        let stage = |stage: &Stored| {
            Ok(format!(
                "{{\"key\": {}, \"outputs\": {}, \"layers\": {}}}",
                serde_json::json!(stage.key),
                lines(&stage.outputs)?,
                lines(&stage.layers)?
            ))
        };
        let stages = self.comparisons.iter().map(stage).collect::<io::Result<Vec<_>>>()?.join(",\n");
        writeln!(
            out,
            "{{\"gate_baseline\": {VERSION}, \"errors\": {}, \"comparisons\": [\n{stages}]}}",
            lines(&self.errors)?
        )
    }
}
