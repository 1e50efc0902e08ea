//! Progress and warnings on standard error. A closed standard error never stops a run.

use std::fmt::Display;
use std::io::Write;
use std::sync::LazyLock;

use indicatif::{MultiProgress, ProgressBar};

static PROGRESS_BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Prints a line above any progress bar.
pub fn print_line(message: impl Display) {
    let _ = PROGRESS_BARS.suspend(|| writeln!(std::io::stderr(), "{message}"));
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
