//! The `driftscope` command: arguments in, reports out.

mod arguments;
mod bars;
mod groups;

use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use arguments::{Arguments, Command};
use bars::Bars;
use driftscope::report::Report;
use driftscope::{DiffOptions, FixFile, InspectOptions, RunOptions, Setup};
use driftscope_formats::{UNTIL_ADVICE, write_atomically};
use driftscope_reports::{one_line, plain, terminal, write_csv, write_html, write_json, write_junit, write_markdown};

/// The system's allocator gives large tensors back to the kernel, and then pays for each page again.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

type Fallible<T> = Result<T, Box<dyn std::error::Error + Send + Sync>>;
/// Whether anything wrong was found.
type Outcome = Fallible<bool>;

fn main() -> ExitCode {
    let Arguments { command, threads, memory } = Arguments::from_command_line();
    if let Some(bytes) = memory {
        driftscope::set_memory_budget(bytes);
    }
    // Status 101 would mean nothing to a script that knows 0, 1 and 2.
    std::panic::set_hook(Box::new(|fault| {
        tell(
            "error",
            &format!("this is a bug in driftscope; please report it with the command and its files\n{fault}"),
        );
        std::process::exit(2);
    }));
    // An allocation that fails says so and aborts, which a script would take for a crash.
    _ = signal_hook::flag::register_conditional_shutdown(signal_hook::consts::SIGABRT, 2, Arc::new(true.into()));
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads.map_or(0, usize::from)).stack_size(16 << 20).build();
    // Work that starts inside the pool hands nothing over between threads for its many small steps.
    let outcome = pool.map_err(Into::into).and_then(|pool| {
        pool.install(|| match command {
            Command::Diff(arguments) => compare(arguments, None, |options| driftscope::diff(options, &Bars::new()))
                .map(|report| report.has_errors()),
            Command::Bisect(arguments) => bisect(arguments),
            Command::Gate(arguments) => gate(arguments),
            Command::Decode(arguments) => decode(*arguments),
            Command::Targets { json } => describe(&driftscope::targets(), json.as_deref()).map(|()| false),
            Command::Report { file, outputs } => show_again(&file, outputs),
            Command::Tune(arguments) => tune(arguments),
            Command::Export(arguments) => export(arguments),
            Command::Completions { shell } => completions(shell),
            Command::Run(arguments) => run(arguments),
            Command::Inspect(arguments) => inspect(arguments),
        })
    });
    match outcome {
        Ok(found_errors) => ExitCode::from(u8::from(found_errors)),
        Err(error) => {
            tell("error", &with_command(error.to_string()));
            ExitCode::from(2)
        }
    }
}

/// Spells out the command that a refusal of some operators advises.
fn with_command(message: String) -> String {
    let Some((_, node)) = message.rsplit_once(UNTIL_ADVICE) else { return message };
    let given = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned());
    let words = Vec::from_iter(given.chain(["--until".to_owned(), node.to_owned()]));
    let command = shlex::try_join(words.iter().map(String::as_str)).unwrap_or_default();
    format!("{message}\n  driftscope {command}")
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

/// Runs a command that takes `diff`'s arguments, and writes the reports that those ask for.
fn compare(
    arguments: arguments::Diff,
    holding: Option<&groups::Holding>,
    command: impl FnOnce(&DiffOptions) -> Result<Report, driftscope::Error>,
) -> Fallible<Report> {
    let mut options = DiffOptions::from(arguments.compared);
    holding.map(|holding| holding.reserve(&mut options.setup)).transpose()?;
    let reports = Reports::reserve(arguments.outputs, &mut options.setup)?;
    reports.write(command(&options)?, &options.setup)
}

fn show_again(file: &Path, outputs: groups::Outputs) -> Outcome {
    let mut setup = Setup::default();
    let reports = Reports::reserve(outputs, &mut setup)?;
    setup.reserved.spare([file])?;
    reports.write(driftscope::read_report(file)?, &setup).map(|_| false)
}

/// The reports that are asked for, whose files are known to be free.
struct Reports {
    outputs: groups::Outputs,
    write_table: Option<Writer>,
    fixes: Option<FixFile>,
}

impl Reports {
    fn reserve(outputs: groups::Outputs, setup: &mut Setup) -> Fallible<Self> {
        let write_table = outputs.table.as_deref().map(table_writer).transpose()?;
        reserve_json(outputs.json.as_deref(), setup)?;
        outputs.html.iter().chain(&outputs.table).try_for_each(|path| setup.reserved.add(path))?;
        let fixes = outputs.fix_out.as_deref().map(|path| FixFile::reserve(path, setup)).transpose()?;
        Ok(Self { outputs, write_table, fixes })
    }

    fn write(self, mut report: Report, setup: &Setup) -> Fallible<Report> {
        let (Self { outputs, write_table, fixes }, command) = (self, arguments::reproducing_command());
        if (outputs.json.is_some() || outputs.html.is_some()) && command.get(1).is_some_and(|name| name != "report") {
            driftscope::record_provenance(&mut report, &command, setup);
        }
        publish(&terminal(&report, outputs.all), outputs.json.as_deref(), |out| write_json(&report, out))?;
        save(outputs.html, |out| write_html(&report, out))?;
        save(outputs.table, |out| write_table.map_or(Ok(()), |write| write(&report, out)))?;
        fixes.map(|file| file.write(&report, setup)).transpose()?;
        Ok(report)
    }
}

fn reserve_json(path: Option<&Path>, setup: &mut Setup) -> Fallible<()> {
    Ok(path.filter(|&path| path != "-").map_or(Ok(()), |path| setup.reserved.add(path))?)
}

type Writer = fn(&Report, &mut dyn Write) -> io::Result<()>;

fn table_writer(path: &Path) -> Fallible<Writer> {
    let problem = match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
        Some("csv") => return Ok(write_csv),
        #[cfg(feature = "parquet")]
        Some("parquet") => return Ok(driftscope_reports::write_parquet),
        #[cfg(not(feature = "parquet"))]
        Some("parquet") => "this build cannot write Parquet; use .csv, or install with `--features parquet`",
        _ => "a table's name must end in .csv or .parquet",
    };
    Err(format!("{}: {problem}", path.display()).into())
}

fn save(path: Option<PathBuf>, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Fallible<()> {
    Ok(path.map_or(Ok(()), |path| write_atomically(&path, write))?)
}

fn bisect(arguments: arguments::Bisect) -> Outcome {
    let report =
        compare(arguments.diff, None, |options| driftscope::bisect(options, arguments.repro.as_deref(), &Bars::new()))?;
    Ok(report.has_errors() || report.bisections.iter().any(|bisection| bisection.fails))
}

/// Where there is a gate, it alone decides the exit status.
fn held(report: &Report, holding: groups::Holding) -> Outcome {
    save(holding.junit, |out| write_junit(report, out))?;
    save(holding.markdown, |out| write_markdown(report, out))?;
    Ok(report.gate.as_ref().map_or(report.has_errors(), |gate| !gate.passed))
}

fn gate(arguments: arguments::Gate) -> Outcome {
    let gate = arguments.holding.options().ok_or("give --baseline")?;
    held(
        &compare(arguments.diff, Some(&arguments.holding), |options| driftscope::gate(options, &gate, &Bars::new()))?,
        arguments.holding,
    )
}

fn decode(arguments: arguments::Decode) -> Outcome {
    let (mut options, outputs, holding) = arguments.split();
    holding.reserve(&mut options.setup)?;
    let reports = Reports::reserve(outputs, &mut options.setup)?;
    held(&reports.write(driftscope::decode(&options, &Bars::new())?, &options.setup)?, holding)
}

fn tune(arguments: arguments::Tune) -> Outcome {
    let (mut options, outputs) = arguments.split();
    let reports = Reports::reserve(outputs, &mut options.setup)?;
    let report = reports.write(driftscope::tune(&options, &Bars::new())?, &options.setup)?;
    Ok(report.has_errors() || report.tune.is_some_and(|tuning| !tuning.is_met))
}

fn export(arguments: arguments::Export) -> Outcome {
    let notes = driftscope::export(&arguments.into(), &Bars::new())?;
    print(|out| notes.iter().try_for_each(|note| writeln!(out, "{}", one_line(note))))?;
    Ok(false)
}

fn completions(shell: clap_complete::Shell) -> Outcome {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut <Arguments as clap::CommandFactory>::command(), "driftscope", &mut script);
    print(|out| out.write_all(&script))?;
    Ok(false)
}

fn run(arguments: arguments::Run) -> Outcome {
    let mut options = RunOptions::new(arguments.artifact, arguments.out);
    (options.target, options.setup, options.all) = (arguments.target, arguments.shared.into(), arguments.all);
    let summary = driftscope::run(&options, &Bars::new())?;
    for warning in summary.warnings.iter() {
        tell("warning", warning);
    }
    print(|out| summary.outputs.iter().try_for_each(|path| writeln!(out, "{}", one_line(&path.to_string_lossy()))))?;
    Ok(false)
}

fn inspect(arguments: arguments::Inspect) -> Outcome {
    let mut options = InspectOptions::new(arguments.artifact);
    (options.targets, options.setup, options.instruction) =
        (arguments.targets, arguments.lowering.into(), arguments.instruction);
    reserve_json(arguments.json.as_deref(), &mut options.setup)?;
    let inspection = driftscope::inspect(&options)?;
    describe(&inspection, arguments.json.as_deref())?;
    Ok(inspection.has_errors())
}

fn describe(subject: &(impl std::fmt::Display + serde::Serialize), json: Option<&Path>) -> Fallible<()> {
    publish(&plain(&subject.to_string()), json, |out| writeln!(out, "{:#}", serde_json::json!(subject)))
}

/// Prints the text and writes the JSON, or with `-` prints the JSON alone.
fn publish(text: &str, json: Option<&Path>, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Fallible<()> {
    if json == Some(Path::new("-")) {
        return Ok(print(write)?);
    }
    print(|out| out.write_all(text.as_bytes()))?;
    Ok(json.map_or(Ok(()), |path| write_atomically(path, write))?)
}
