//! The report for a terminal: the verdict, the findings, the stages and the worst layers.

use driftscope_analysis::report::{
    Bisection, Check, Comparison, Cost, Finding, Fix, Found, Gate, JointFix, Output, Report, Scale, Severity, TensorRow,
};
use driftscope_analysis::{Number, figure, percent};

use crate::columns::{aligned, in_a_sentence, one_line, shortened, wrapped};
use crate::{accuracy, decoding, tuning};

pub(crate) const WIDTH: usize = 100;
/// What fits one screen.
const DETAILED_FINDINGS: usize = 2;
const FEW_STAGES: usize = 4;
const LISTED_FINDINGS: usize = 6;
const WORST_LAYERS: usize = 6;

/// Text with its control characters spelled out, so that it cannot move the cursor or change the terminal. Its lines
/// stay, but for those that a name between backticks would break.
pub fn plain(text: &str) -> String {
    let parts: Vec<&str> = text.split('`').collect();
    let part = |(at, part): (usize, &&str)| match at % 2 == 1 && at + 1 < parts.len() {
        true => one_line(part),
        false => plain_lines(part),
    };
    parts.iter().enumerate().map(part).collect::<Vec<_>>().join("`")
}

fn plain_lines(text: &str) -> String {
    text.split('\n').map(one_line).collect::<Vec<_>>().join("\n")
}

pub(crate) fn decibels(number: Number) -> String {
    if number.0 == f64::INFINITY { "exact".to_owned() } else { format!("{:.1}", number.0) }
}

pub(crate) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub(crate) fn verdict(report: &Report) -> String {
    let errors = report.findings.iter().filter(|finding| finding.severity == Severity::Error).count();
    let warnings = report.findings.len() - errors;
    let and_warnings = if warnings == 0 { String::new() } else { format!(", {}", counted(warnings, "warning")) };
    let outcome = match report.findings.first().filter(|_| errors > 0) {
        Some(first) => format!(
            "{}{and_warnings}. The first is {} at `{}` on {}.",
            counted(errors, "error"),
            first.kind,
            in_a_sentence(&first.node),
            first.target
        ),
        // The goal has decided what is good enough, and not the usual limits.
        None if report.tune.is_some() => format!("judged by that goal{and_warnings}."),
        None => format!("no errors{and_warnings}."),
    };
    let gate = match &report.gate {
        Some(gate) if gate.updated => "The baseline is stored. ",
        Some(gate) if gate.passed => "The gate passes. ",
        Some(_) => "The gate fails. ",
        None => "",
    };
    let extent = report.decode.as_ref().map_or(counted(report.samples, "sample"), |own| {
        counted(own.tokens.len().saturating_sub(own.prompt_len), "step")
    });
    format!("{gate}{}, {extent}: {outcome}", report.artifact)
}

fn headline(finding: &Finding) -> String {
    let severity = if finding.severity == Severity::Error { "error" } else { "warning" };
    let module = if finding.module.is_empty() { String::new() } else { format!(" in {}", finding.module) };
    let repeats =
        if finding.nodes.len() > 1 { format!(", and {} more", finding.nodes.len() - 1) } else { String::new() };
    one_line(&format!(
        "{severity}: {} on {} at {}{module}{repeats}",
        finding.kind,
        finding.target,
        in_a_sentence(&finding.node)
    )) + "\n"
}

fn change(sqnr_db: [Number; 2], kl: Option<(Number, Number)>) -> String {
    let [before, after] =
        sqnr_db.map(|db| if db.0 == f64::INFINITY { "exact".to_owned() } else { format!("{:.1} dB", db.0) });
    format!(
        "{before} to {after}{}",
        kl.map_or(String::new(), |(before, after)| format!(", KL {} to {}", figure(before.0), figure(after.0)))
    )
}

fn change_of_agreement([before, after]: [Number; 2]) -> String {
    format!("{} to {} agreement", percent(before.0), percent(after.0))
}

fn change_of_part(slice: [Number; 2]) -> String {
    format!("the worst part from {}", change(slice, None))
}

pub(crate) fn trial(fix: &Fix) -> String {
    let effect = match (fix.sqnr_db_before, fix.sqnr_db_after) {
        _ if let Some(agreement) = fix.agreement => change_of_agreement(agreement),
        _ if let Some(slice) = fix.slice_sqnr_db => change_of_part(slice),
        (Some(before), Some(after)) if fix.verified => change([before, after], fix.kl_before.zip(fix.kl_after)),
        _ => return "not verified".to_owned(),
    };
    let effect = effect + &fix.cost.as_ref().map(cost).unwrap_or_default();
    let Some(alone) = &fix.alone else { return format!("tried: {effect}") };
    let own = alone.agreement.map(change_of_agreement).or(alone.slice_sqnr_db.map(change_of_part));
    let own = own.unwrap_or_else(|| change(alone.sqnr_db, alone.kl.map(Into::into)));
    format!("tried alone: {own}; with the other errors mended: {effect}")
}

fn cost(cost: &Cost) -> String {
    let Cost { nodes_off_chip, weight_bytes: [bytes, more_bytes], wide_share, .. } = *cost;
    let [share, more_share] = wide_share.map(|share| format!("{:.0}%", 100.0 * share.0));
    let parts = [
        (nodes_off_chip > 0).then(|| format!("{} off the chip", counted(nodes_off_chip, "node"))),
        (bytes != more_bytes).then(|| format!("weights from {bytes} to {more_bytes} bytes")),
        (share != more_share).then(|| format!("from {share} to {more_share} of multiplications at 16 bits or more")),
    ];
    let parts: Vec<String> = parts.into_iter().flatten().collect();
    if parts.is_empty() {
        "; on the chip, at the same size".to_owned()
    } else {
        format!("; cost: {}", parts.join(", "))
    }
}

pub(crate) fn joint_fix(fix: &JointFix) -> String {
    let shortfall = if fix.is_enough { "" } else { ", which is still damaged" };
    let effect = fix.agreement.map(change_of_agreement).or(fix.slice_sqnr_db.map(change_of_part));
    let effect =
        effect.unwrap_or_else(|| change([fix.sqnr_db_before, fix.sqnr_db_after], fix.kl_before.zip(fix.kl_after)));
    format!("The rules for {} together: {effect}{shortfall}.", fix.target)
}

fn checks(gate: &Gate, all: bool) -> String {
    let shown = gate.checks.iter().filter(|check| all || !check.passed || check.name == "layers");
    let line = |check: &Check| {
        format!(
            "{}: {}, {}\n{}",
            if check.passed { "ok" } else { "failed" },
            one_line(&check.comparison),
            one_line(&check.name),
            wrapped(&check.message, "  ", WIDTH)
        )
    };
    shown.map(line).collect()
}

pub(crate) fn bisection_verdict(found: &Bisection) -> String {
    let (candidate, effort) =
        (&found.candidate, format!("{} over {}", counted(found.runs, "run"), counted(found.searched, "node")));
    let in_decibels = found.sqnr_db_alone.zip(found.sqnr_db_without).map(|(alone, without)| {
        [decibels(alone), decibels(without).replace("exact", "inf")].map(|figure| figure + " dB")
    });
    match found.agreement.map(|both| both.map(|share| percent(share.0) + " agreement")).or(in_decibels) {
        _ if !found.fails => format!("{candidate} does not fail, so there is nothing to bisect."),
        Some([alone, without]) => format!(
            "{candidate} fails by {} ({effort}). The output has {alone} with nothing else as the candidate, and {without} with everything else.",
            if found.nodes.len() == 1 {
                "one node".to_owned()
            } else {
                format!("{} nodes together", found.nodes.len())
            }
        ),
        None => format!(
            "{candidate} fails by errors that are spread over the model: no few nodes do it together ({effort})."
        ),
    }
}

fn bisection(found: &Bisection) -> String {
    let nodes = found.nodes.iter().map(|own| {
        vec![format!("  {}", own.node), short_op(&own.op), own.module.clone(), own.source.clone().unwrap_or_default()]
    });
    let repro = found.repro.as_ref().map_or(String::new(), |folder| {
        format!("The failing subgraph is in {folder}; command.txt there shows the failure.\n")
    });
    wrapped(&bisection_verdict(found), "", WIDTH) + &aligned(&nodes.collect::<Vec<_>>(), 4) + &repro
}

/// One finding in full, with every node that it concerns.
pub fn finding_with_nodes(finding: &Finding) -> String {
    detailed(finding, true) + &wrapped(&format!("nodes: {}", finding.nodes.join(", ")), "  ", WIDTH)
}

fn detailed(finding: &Finding, all: bool) -> String {
    let mut text = headline(finding);
    text.extend(finding.source.as_ref().map(|source| {
        format!("  {}\n", one_line(source).chars().take(if all { usize::MAX } else { 2 * WIDTH }).collect::<String>())
    }));
    text += &wrapped(&finding.summary, "  ", WIDTH);
    let trial = trial(&finding.fix);
    text += &wrapped(&format!("fix ({trial}): {}", finding.fix.summary), "  ", WIDTH);
    for line in finding.fix.recipe.iter().filter(|_| all || finding.fix.verified).flat_map(|recipe| recipe.lines()) {
        let is_long = !all && line.chars().count() > WIDTH - 6;
        text += &if is_long {
            format!("    {} ... (--all shows the rest)\n", line.chars().take(WIDTH - 32).collect::<String>())
        } else {
            format!("    {line}\n")
        };
    }
    text
}

fn findings(report: &Report, all: bool) -> Vec<String> {
    let is_detailed = |index: usize| {
        all || index == 0
            || (index < DETAILED_FINDINGS
                && report.comparisons.len() <= FEW_STAGES
                && report.findings[index].severity == Severity::Error)
    };
    let (full, brief): (Vec<_>, Vec<_>) =
        report.findings.iter().enumerate().partition(|(index, _)| is_detailed(*index));
    let mut listed: String = brief.iter().take(LISTED_FINDINGS).map(|(_, finding)| headline(finding)).collect();
    if brief.len() > LISTED_FINDINGS {
        listed += &format!("and {} more\n", brief.len() - LISTED_FINDINGS);
    }
    full.into_iter().map(|(_, finding)| detailed(finding, all)).chain([listed]).collect()
}

pub(crate) fn stage_name(comparison: &Comparison) -> String {
    comparison
        .target
        .as_ref()
        .map_or_else(|| comparison.candidate.clone(), |target| format!("{} (for {target})", comparison.candidate))
}

/// Its SQNR, or what stands for that.
pub(crate) fn main_figure(output: &Output) -> String {
    output.agreement.map_or_else(|| decibels(output.sqnr_db), |share| percent(share.0) + " agree")
}

/// Each stage's worst output, or all of them, and then what is wrong with the damaged ones.
fn stages(report: &Report, all: bool) -> String {
    let heading = ["stage", "output", "kind", "SQNR dB", "vs previous", "cosine", "max error", "top-1", "KL"];
    let (mut rows, mut damages) = (vec![heading.map(str::to_owned).to_vec()], String::new());
    for comparison in &report.comparisons {
        let judged = comparison.outputs.iter().take(if report.decode.is_some() { 1 } else { usize::MAX });
        let rank = |output: &Output| output.margin_db.unwrap_or(output.sqnr_db).0;
        let worst = judged.min_by(|a, b| rank(a).total_cmp(&rank(b)));
        for output in
            comparison.outputs.iter().filter(|&own| all || worst.is_some_and(|worst| std::ptr::eq(worst, own)))
        {
            let kind = output.kind.map_or_else(String::new, |kind| kind.to_string());
            let mut row = vec![stage_name(comparison), shortened(&output.name, 16), kind, main_figure(output)];
            if output.agreement.is_none() {
                let of_logits = |figure: Option<Number>| figure.filter(|_| output.is_logits);
                row.extend([
                    output.previous_sqnr_db.map_or_else(String::new, decibels),
                    format!("{:.5}", output.cosine.0),
                    figure(output.max_abs.0),
                    of_logits(output.top1_agreement)
                        .map_or_else(String::new, |share| format!("{:.0}%", 100.0 * share.0)),
                    of_logits(output.kl).map_or_else(String::new, |kl| format!("{:.4}", kl.0)),
                ]);
            }
            rows.push(row);
            let damage = output.damage.as_ref().filter(|_| comparison.target.is_none());
            let sentence = |damage| format!("On {}, `{}` has {damage}.", comparison.candidate, output.name);
            damages.extend(damage.map(|damage| wrapped(&sentence(damage), "", WIDTH)));
        }
    }
    aligned(&rows, 3) + &damages
}

pub(crate) fn short_op(op: &str) -> String {
    op.split('.').nth(1).unwrap_or(op).to_owned()
}

fn worst_layers(report: &Report) -> String {
    let finals: Vec<&Comparison> = report.comparisons.iter().filter(|comparison| comparison.target.is_none()).collect();
    let mut rows = vec![["worst layers", "node", "op", "module", "local dB", "total dB"].map(str::to_owned).to_vec()];
    for comparison in &finals {
        let mut tensors: Vec<&TensorRow> =
            comparison.tensors.iter().filter(|row| row.local_sqnr_db.0 < f64::INFINITY).collect();
        tensors.sort_by(|a, b| a.local_sqnr_db.0.total_cmp(&b.local_sqnr_db.0));
        for row in tensors.into_iter().take((WORST_LAYERS / finals.len()).max(1)) {
            let names = [
                comparison.candidate.clone(),
                shortened(&row.node, 22),
                shortened(&short_op(&row.op), 14),
                shortened(&row.module, 30),
            ];
            rows.push(names.into_iter().chain([decibels(row.local_sqnr_db), decibels(row.sqnr_db)]).collect());
        }
    }
    if rows.len() > 1 { aligned(&rows, 4) } else { String::new() }
}

fn every_row(comparison: &Comparison) -> String {
    let heading = [
        "node",
        "op",
        "module",
        "local dB",
        "total dB",
        "vs previous",
        "cosine",
        "max error",
        "steps",
        "min",
        "max",
        "NaN",
        "inf",
        "clipped",
        "worst channel",
    ];
    let row = |(row, is_step): (&TensorRow, bool)| {
        vec![
            if is_step { format!("  {}", row.candidate_node) } else { row.node.clone() },
            short_op(&row.op),
            row.module.clone(),
            decibels(row.local_sqnr_db),
            decibels(row.sqnr_db),
            row.previous_sqnr_db.map_or_else(String::new, decibels),
            format!("{:.5}", row.cosine.0),
            figure(row.max_abs.0),
            row.max_abs_steps.map_or_else(String::new, |steps| figure(steps.0)),
            figure(row.baseline.min.0),
            figure(row.baseline.max.0),
            row.candidate.nan.to_string(),
            row.candidate.infinite.to_string(),
            row.clipped.to_string(),
            row.worst_channel
                .as_ref()
                .map_or_else(String::new, |channel| format!("{}: {}", channel.index, decibels(channel.sqnr_db))),
        ]
    };
    let tensors = comparison
        .tensors
        .iter()
        .flat_map(|own| [(own, false)].into_iter().chain(own.steps.iter().map(|step| (step, true))));
    let rows: Vec<_> = [heading.map(str::to_owned).to_vec()].into_iter().chain(tensors.map(row)).collect();
    let unaligned: String = comparison
        .unaligned
        .iter()
        .map(|each| format!("not aligned: {}: {}\n", one_line(&each.node), each.reason))
        .collect();
    format!(
        "{} against {}\n{}{unaligned}",
        one_line(&stage_name(comparison)),
        one_line(&comparison.baseline),
        aligned(&rows, 3)
    )
}

/// One screen, or with `all` every finding and every tensor.
pub fn terminal(report: &Report, all: bool) -> String {
    let mut sections = Vec::from_iter(
        report.tune.iter().flat_map(|own| [wrapped(&tuning::verdict(own), "", WIDTH), tuning::curve(own)]),
    );
    sections.push(wrapped(&verdict(report), "", WIDTH));
    sections.extend(report.gate.iter().map(|gate| checks(gate, all)));
    sections.extend(report.bisections.iter().map(bisection));
    sections.extend(findings(report, all));
    let is_several =
        |fix: &&JointFix| report.findings.iter().filter(|own| own.target == fix.target && own.fix.verified).count() > 1;
    sections.push(report.fixes.iter().filter(is_several).map(|fix| wrapped(&joint_fix(fix), "", WIDTH)).collect());
    sections.extend(report.decode.iter().map(decoding::texts));
    sections.push(accuracy::section(report, all));
    sections.push(stages(report, all));
    sections.extend(report.decode.iter().map(|decode| decoding::steps(decode, all)));
    if all {
        sections.extend(report.comparisons.iter().map(every_row));
    } else {
        sections.push(worst_layers(report));
    }
    let searched = report
        .comparisons
        .iter()
        .filter(|comparison| comparison.tensors.iter().any(|row| row.aligned_by != Found::Lowering));
    let fitted = |comparison: &Comparison| {
        comparison
            .tensors
            .iter()
            .filter(|row| row.encoding.as_ref().is_some_and(|encoding| encoding.source == Scale::Fitted))
            .count()
    };
    let coverage = |comparison: &Comparison| {
        let guessed = Some(fitted(comparison))
            .filter(|&count| count > 0)
            .map_or(String::new(), |count| format!(" ({count} with a fitted scale)"));
        format!(
            "{}: {} aligned{guessed}, {} not.\n",
            one_line(&comparison.candidate),
            counted(comparison.tensors.len(), "tensor"),
            comparison.unaligned.len()
        )
    };
    sections.push(report.decode.as_ref().map_or_else(|| searched.map(coverage).collect(), decoding::conventions));
    let hint = (!all).then_some("--all shows every finding and tensor.");
    sections.push(report.notes.iter().map(String::as_str).chain(hint).map(|note| wrapped(note, "", WIDTH)).collect());
    sections.retain(|section| !section.is_empty());
    plain_lines(&sections.join("\n"))
}
