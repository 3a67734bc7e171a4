//! The progress bar of long-running subcommands. It is drawn only if stderr is a terminal.

use std::{ops::ControlFlow, time::Duration};

use dlferry::fold::Stage;
use indicatif::{ProgressBar, ProgressStyle};

/// A progress bar that is cleared on drop.
pub(crate) struct Progress(ProgressBar);

impl Progress {
    pub fn new() -> Self {
        let bar = ProgressBar::new(1);
        if let Ok(style) = ProgressStyle::with_template("{msg:10} {bar:40} {percent:>3}% {elapsed}")
        {
            bar.set_style(style);
        }
        if !bar.is_hidden() {
            // The elapsed time advances during a long step, such as one run of a large model.
            bar.enable_steady_tick(Duration::from_millis(200));
        }
        Self(bar)
    }

    /// Returns a function that shows the written and total bytes of a conversion.
    pub fn make_byte_observer(&self) -> impl Fn(u64, u64) + use<> {
        let bar = self.0.clone().with_message("converting");
        move |written, total| {
            if bar.length() != Some(total) {
                bar.set_length(total);
            }
            bar.set_position(written);
        }
    }

    pub fn make_observer(&self) -> impl Fn(Stage, usize, usize) -> ControlFlow<()> + use<> {
        let bar = self.0.clone();
        move |stage, completed, total| {
            bar.set_message(stage.to_string());
            bar.set_length(total as u64);
            bar.set_position(completed as u64);
            ControlFlow::Continue(())
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}
