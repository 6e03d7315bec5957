//! Logging. The logger is user code, so its panics must not unwind through the loop.

use std::fmt::Display;
use std::io::{self, Write};

/// As `log::log!`, with the level's unqualified name.
macro_rules! log {
    ($level:ident, $($message:tt)+) => {
        if log::Level::$level <= log::STATIC_MAX_LEVEL && log::Level::$level <= log::max_level() {
            $crate::util::suppress_panic(|| log::log!(log::Level::$level, $($message)+));
        }
    };
}

/// Reports an error that has no caller to return to: to the logger, or to stderr if there is none.
#[cold]
pub(crate) fn report_error(error: impl Display) {
    // `error` moves into the closure because dropping it may drop a panic payload.
    super::suppress_panic(move || {
        if log::log_enabled!(log::Level::Error) {
            log::error!("{error}");
        } else {
            // A single write, so that the line does not interleave with other output.
            let _ = io::stderr().write_all(format!("handbell: {error}\n").as_bytes());
        }
    });
}
