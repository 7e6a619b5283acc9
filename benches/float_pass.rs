//! Times warm float passes of a `.pt2` on its example inputs, and prints their median in seconds.
//! `benches/against_pytorch.py` runs it beside PyTorch.

use std::path::PathBuf;
use std::time::Instant;

use driftscope_formats::{Artifact, Reading, Samples};
use driftscope_reference::Program;

const WARM_UP: usize = 3;
const PASSES: usize = 21;

/// As the command has.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let path = std::env::args_os().skip(1).map(PathBuf::from).find(|path| path.exists()).ok_or("give a .pt2 file")?;
    let artifact = Artifact::open(&path, &Reading::default())?;
    let inputs = Samples::find(&[], &artifact)?.load(0, &artifact)?.inputs;
    let program = Program::new(artifact.graph);
    let pass = |_| {
        let start = Instant::now();
        program.run(&inputs).map(|_| start.elapsed())
    };
    let mut times =
        rayon::scope(|_| (0..WARM_UP + PASSES).map(pass).collect::<Result<Vec<_>, _>>())?.split_off(WARM_UP);
    times.sort();
    println!("{}", times[PASSES / 2].as_secs_f64());
    Ok(())
}
