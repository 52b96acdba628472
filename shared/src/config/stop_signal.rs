//! This is the signal that asks a program to exit.

use rustix::process::Signal;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum StopSignal {
    #[default]
    Term,
    Int,
    Quit,
    Hup,
    Usr1,
    Usr2,
    Winch,
    Kill,
}

impl StopSignal {
    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }

    /// Returns a name such as `SIGTERM`.
    pub fn name(self) -> String {
        format!("SIG{self:?}").to_ascii_uppercase()
    }

    pub fn signal(self) -> Signal {
        match self {
            Self::Term => Signal::TERM,
            Self::Int => Signal::INT,
            Self::Quit => Signal::QUIT,
            Self::Hup => Signal::HUP,
            Self::Usr1 => Signal::USR1,
            Self::Usr2 => Signal::USR2,
            Self::Winch => Signal::WINCH,
            Self::Kill => Signal::KILL,
        }
    }

    /// Takes a name in any case, with or without `SIG`.
    pub(super) fn parse(text: &str) -> Result<Self, &'static str> {
        let name = text.to_ascii_uppercase();
        serde_json::from_value(name.strip_prefix("SIG").unwrap_or(&name).into())
            .or(Err("use SIGTERM, SIGINT, SIGQUIT, SIGHUP, SIGUSR1, SIGUSR2, SIGWINCH or SIGKILL"))
    }
}
