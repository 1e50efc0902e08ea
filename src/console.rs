//! Progress and warnings on standard error. A closed standard error never stops a run.

use std::fmt::Display;
use std::io::Write;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};

use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget};

static PROGRESS_BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);
static IS_SILENT: AtomicBool = AtomicBool::new(false);

/// From now on, only `print_error` prints.
pub fn silence_progress() {
    IS_SILENT.store(true, Ordering::Relaxed);
    PROGRESS_BARS.set_draw_target(ProgressDrawTarget::hidden());
}

/// One write keeps the line whole where several processes share standard error.
fn write_line(message: impl Display) {
    let _ = PROGRESS_BARS.suspend(|| std::io::stderr().write_all(format!("{message}\n").as_bytes()));
}

/// Prints a line above any progress bar.
pub fn print_line(message: impl Display) {
    if !IS_SILENT.load(Ordering::Relaxed) {
        write_line(message);
    }
}

pub fn print_error(message: impl Display) {
    write_line(format_args!("error: {message}"));
}

pub fn print_notice(message: impl Display) {
    print_line(format_args!("notice: {message}"));
}

pub fn print_warning(message: impl Display) {
    print_line(format_args!("warning: {message}"));
}

/// Draws `bar` below the printed lines. It is hidden unless standard error is a terminal.
pub fn add_progress_bar(bar: ProgressBar) -> ProgressBar {
    PROGRESS_BARS.add(bar)
}
