//! SIGINT and SIGTERM ask the loop to stop after the current step.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result};
use signal_hook::consts::{SIGINT, SIGTERM};

/// The error of a run that a signal stopped.
#[derive(Debug)]
pub struct Interrupted {
    pub signal: u8,
    pub step: usize,
    pub run_path: PathBuf,
}

impl std::fmt::Display for Interrupted {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        let (signal, step, path) = (self.signal, self.step, self.run_path.display());
        write!(formatter, "stopped by signal {signal} after step {step}; --resume continues the run in {path}")
    }
}

impl std::error::Error for Interrupted {}

pub struct StopRequest {
    signal: Arc<AtomicUsize>,
}

impl StopRequest {
    pub fn install_handlers() -> Result<Self> {
        let signal = Arc::new(AtomicUsize::new(0));
        for number in [SIGINT, SIGTERM] {
            signal_hook::flag::register_usize(number, signal.clone(), number as usize)
                .with_context(|| format!("cannot handle signal {number}"))?;
        }
        #[cfg(unix)]
        {
            // With a handler, a write past the file size limit returns an error instead of ending the process.
            signal_hook::flag::register(signal_hook::consts::SIGXFSZ, Arc::default())?;
            exit_on_repeated_interrupt()?;
        }
        Ok(Self { signal })
    }

    pub fn get_signal(&self) -> Option<u8> {
        Some(self.signal.load(Ordering::Relaxed) as u8).filter(|&signal| signal != 0)
    }
}

#[cfg(unix)]
fn exit_on_repeated_interrupt() -> Result<()> {
    use std::time::{Duration, Instant};

    /// A wrapper such as `timeout` delivers one interrupt twice: to the process and to its group.
    const DUPLICATE_INTERVAL: Duration = Duration::from_secs(1);

    let mut interrupts = signal_hook::iterator::Signals::new([SIGINT])?;
    std::thread::Builder::new().spawn(move || {
        interrupts.forever().next();
        let first_time = Instant::now();
        crate::console::print_notice("finishing the step and writing a checkpoint; press Ctrl-C again to exit now");
        if interrupts.forever().any(|_| first_time.elapsed() > DUPLICATE_INTERVAL) {
            signal_hook::low_level::exit(128 + SIGINT);
        }
    })?;
    Ok(())
}
