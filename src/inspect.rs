//! `driftscope inspect`

use std::collections::BTreeMap;
use std::fmt::{self, Write};
use std::path::PathBuf;

use driftscope_analysis::report::{Finding, Severity};
use driftscope_analysis::{refusals, unusable_scales};
use driftscope_formats::{Artifact, Contents, Instruction, Port};
use driftscope_graph::{Granularity, Graph, Op};
use driftscope_targets::{Flow, Recipe, Target, TargetError};
use serde::Serialize;

use crate::setup::file_name;
use crate::{Error, Setup};

/// What an artifact holds. It displays as text, and serializes as the command's JSON.
#[derive(Clone, Debug, Serialize)]
pub struct Inspection {
    schema: u32,
    #[serde(flatten)]
    contents: Contents,
    /// Mutable buffers.
    state: Vec<Port>,
    /// How many tensors have each kind of encoding.
    encodings: BTreeMap<String, usize>,
    cannot_run: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    instruction: Option<Instruction>,
    /// Scales that cannot be used, and what the targets' chips refuse or leave to the CPU.
    findings: Vec<Finding>,
    /// The targets that were checked, each with its chip.
    targets: Vec<String>,
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct InspectOptions {
    pub artifact: PathBuf,
    /// Each `BACKEND:SCHEME`. With none, a chip in `setup` is checked against the artifact's own encodings.
    pub targets: Vec<String>,
    pub setup: Setup,
    /// One instruction of a `.pte` to describe, named `chain:index`.
    pub instruction: Option<String>,
}

impl InspectOptions {
    pub fn new(artifact: impl Into<PathBuf>) -> Self {
        Self { artifact: artifact.into(), targets: Vec::new(), setup: Setup::default(), instruction: None }
    }
}

impl Inspection {
    /// Whether a chip would refuse the artifact, or it has a scale that ruins it.
    pub fn has_errors(&self) -> bool {
        self.findings.iter().any(|finding| finding.severity == Severity::Error)
    }

    /// The rules depend on widths and not on ranges, so nothing is calibrated.
    fn check(&mut self, graph: &Graph, target: Target, recipe: &Recipe) -> Result<(), TargetError> {
        let lowered = Flow::new(graph, target, recipe)?.lower()?;
        self.findings.extend(refusals(&lowered, target).into_iter().map(|own| own.finding));
        self.findings.sort_by_key(|finding| finding.severity);
        self.targets.push(target.chip().map_or(target.to_string(), |chip| format!("{target} on {chip}")));
        Ok(())
    }
}

/// Describes an artifact, and what its targets' chips would make of it.
pub fn inspect(options: &InspectOptions) -> Result<Inspection, Error> {
    let InspectOptions { artifact: path, setup, .. } = options;
    let implied = setup.chip()?.filter(|_| options.targets.is_empty()).map(|chip| vec![chip.backend().name.to_owned()]);
    let (targets, reading) = (setup.targets(implied.as_ref().unwrap_or(&options.targets))?, setup.reading());
    let instruction = options.instruction.as_deref();
    let (contents, artifact) = Artifact::examine(path, &reading);
    setup.spare(
        [path]
            .into_iter()
            .chain(&setup.etrecord)
            .chain(&setup.recipe)
            .chain(artifact.iter().flat_map(|own| &own.files)),
    )?;
    let instruction =
        instruction.map(|name| driftscope_formats::instruction(path, &reading, name)).transpose().map_err(Error::of)?;
    let mut inspection = Inspection {
        schema: 1,
        contents,
        state: Vec::new(),
        encodings: BTreeMap::new(),
        cannot_run: None,
        instruction,
        findings: Vec::new(),
        targets: Vec::new(),
    };
    let artifact = match artifact {
        Ok(artifact) => artifact,
        Err(error) if inspection.contents.operators.is_empty() || !targets.is_empty() => return Err(Error::of(error)),
        Err(error) => return Ok(Inspection { cannot_run: Some(error.problem), ..inspection }),
    };
    let (recipe, graph) = (setup.recipe(&artifact, &targets)?, artifact.graph);
    inspection.findings = unusable_scales(&graph, &file_name(path));
    targets
        .into_iter()
        .try_for_each(|target| inspection.check(&graph, target, &recipe))
        .map_err(|error| Error::in_file(path, error))?;
    inspection.state = graph
        .states
        .iter()
        .map(|state| &graph[state.read])
        .map(|node| Port::new(node.label(), Some(node.dtype), node.dims.clone()))
        .collect();
    for ((_, node), is_fixed) in graph.nodes().zip(graph.fixed_values()) {
        let Op::Dequantize(encoding) = &node.op else { continue };
        let grouping = match encoding.granularity {
            Granularity::Axis(_) if !encoding.is_per_tensor() => "by channel",
            Granularity::Blocks(_) if !encoding.is_per_tensor() => "in blocks",
            _ => "by tensor",
        };
        *inspection
            .encodings
            .entry(format!(
                "{}, {} bits, {grouping}",
                if is_fixed { "constants" } else { "activations" },
                encoding.bits()
            ))
            .or_default() += 1;
    }
    Ok(inspection)
}

fn describe(instruction: &Instruction, out: &mut impl Write) -> fmt::Result {
    writeln!(out, "instruction {}: {}", instruction.instruction, instruction.op)?;
    if let Some(source) = &instruction.source {
        writeln!(out, "  node {} in {}, at {source}", instruction.node, instruction.module)?;
    }
    for operand in &instruction.operands {
        writeln!(
            out,
            "  {} = {}{}",
            operand.name,
            operand.value,
            operand.from.as_ref().map_or(String::new(), |from| format!(", from {from}"))
        )?;
    }
    instruction.results.iter().try_for_each(|result| writeln!(out, "  gives {result}"))?;
    instruction.remarks.iter().try_for_each(|remark| writeln!(out, "{remark}"))
}

impl fmt::Display for Inspection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(instruction) = &self.instruction {
            return describe(instruction, f);
        }
        let contents = &self.contents;
        let ports = |ports: &[Port]| ports.iter().map(|port| format!("{}: {port}", port.name)).collect::<Vec<_>>();
        let counts = |counts: &BTreeMap<String, usize>| {
            let mut sorted = Vec::from_iter(counts);
            sorted.sort_by_key(|(_, count)| std::cmp::Reverse(**count));
            sorted.into_iter().map(|(name, count)| format!("{count:>5}  {name}")).collect::<Vec<_>>()
        };
        let delegates = contents.delegates.iter().flat_map(|delegate| {
            let heading = format!(
                "{} at {}, which {} run here",
                delegate.backend,
                delegate.instruction,
                if delegate.runnable { "can" } else { "cannot" }
            );
            let settings = delegate.settings.iter().map(|(key, value)| format!("  {key}: {value}"));
            [heading]
                .into_iter()
                .chain(settings)
                .chain(delegate.boundary.iter().map(|tensor| format!("  boundary: {tensor}")))
        });
        let sections = [
            ("methods (the first is shown)", contents.methods.clone()),
            ("inputs", ports(&contents.inputs)),
            ("outputs", ports(&contents.outputs)),
            ("state", ports(&self.state)),
            ("operators", counts(&contents.operators)),
            ("encodings", counts(&self.encodings)),
            ("delegates", delegates.collect()),
            ("cannot be run", self.cannot_run.iter().flat_map(|problem| problem.lines()).map(str::to_owned).collect()),
        ];
        writeln!(f, "{}", contents.format)?;
        sections.iter().filter(|(_, lines)| !lines.is_empty()).try_for_each(|(title, lines)| {
            writeln!(f, "\n{title}")?;
            lines.iter().try_for_each(|line| writeln!(f, "  {}", driftscope_reports::one_line(line)))
        })?;
        let verdict =
            if self.findings.is_empty() { "no node breaks a known rule" } else { "some nodes break its rules" };
        (!self.targets.is_empty()).then(|| writeln!(f, "\n{}: {verdict}", self.targets.join(", "))).transpose()?;
        self.findings.iter().try_for_each(|finding| write!(f, "\n{}", driftscope_reports::finding_with_nodes(finding)))
    }
}
