//! This recognises a container's health check where Rouse can ask the same thing itself. Docker runs the check only
//! every 30 s by default, and the first time only after as long.

use std::net::SocketAddr;

use rouse_shared::config::Protocol;

use crate::platform::probe::Probe;

/// These only hide the output of a check, or settle its exit status.
const HARMLESS_ENDINGS: [&str; 5] =
    ["|| exit 1", "2>&1", "> /dev/null", ">/dev/null", "1>/dev/null"];
const OWN_HOSTS: [&str; 4] = ["localhost", "127.0.0.1", "0.0.0.0", "[::1]"];

#[derive(Debug, PartialEq)]
pub struct DirectCheck {
    pub port: u16,
    question: Question,
}

#[derive(Debug, PartialEq)]
enum Question {
    Get { host: String, path: String },
    PostgresLogin,
    RedisPing,
}

impl DirectCheck {
    /// Returns `None` for a command that does anything else, or anything more.
    pub fn of(command: &[String]) -> Option<Self> {
        let words: Vec<&str> = match command.split_first()? {
            (kind, words) if kind == "CMD" => words.iter().map(String::as_str).collect(),
            (kind, [line]) if kind == "CMD-SHELL" => words_of(line)?,
            _ => return None,
        };
        let (program, arguments) = words.split_first()?;
        let port_or = |usual: u16| {
            let given = arguments.iter().enumerate().find_map(|(index, word)| match *word {
                "-p" | "--port" => arguments.get(index + 1).copied(),
                word => word.strip_prefix("--port=").or(word.strip_prefix("-p")),
            });
            given.map_or(Some(usual), |text| text.parse().ok())
        };
        match program.rsplit('/').next()? {
            "pg_isready" => Some(Self { port: port_or(5432)?, question: Question::PostgresLogin }),
            "redis-cli" | "valkey-cli" if arguments.last()?.eq_ignore_ascii_case("ping") => {
                Some(Self { port: port_or(6379)?, question: Question::RedisPing })
            }
            "curl" | "wget" => arguments.iter().find_map(|word| Self::of_url(word)),
            _ => None,
        }
    }

    fn of_url(word: &str) -> Option<Self> {
        let url: http::Uri =
            format!("http://{}", word.trim_start_matches("http://")).parse().ok()?;
        let host = url.authority().filter(|authority| OWN_HOSTS.contains(&authority.host()))?;
        let path = url.path_and_query().map_or("/", |path| path.as_str());
        let question = Question::Get { host: host.to_string(), path: path.into() };
        Some(Self { port: url.port_u16().unwrap_or(80), question }).filter(|_| !word.contains('$'))
    }

    pub fn protocol(&self) -> Protocol {
        match self.question {
            Question::Get { .. } => Protocol::Http,
            Question::PostgresLogin => Protocol::Postgres,
            Question::RedisPing => Protocol::Tcp,
        }
    }

    pub fn probe(&self, address: SocketAddr) -> Probe {
        let mut probe = Probe { protocol: self.protocol(), ..Probe::of_port(address) };
        match &self.question {
            Question::Get { host, path } => {
                probe.healthcheck = Some(path.clone());
                probe.options.host = Some(host.clone());
            }
            Question::PostgresLogin => {}
            Question::RedisPing => {
                probe.options.send = Some("PING\r\n".into());
                probe.options.expect = Some("+PONG".into());
            }
        }
        probe
    }
}

fn words_of(mut line: &str) -> Option<Vec<&str>> {
    while let Some(rest) =
        HARMLESS_ENDINGS.iter().rev().find_map(|ending| line.trim_end().strip_suffix(ending))
    {
        line = rest;
    }
    let is_one_command = !line.contains([';', '&', '|', '`', '\n', '(']);
    is_one_command
        .then(|| line.split_whitespace().map(|word| word.trim_matches(['"', '\''])).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn in_shell(line: &str) -> Option<(u16, Protocol, Option<String>)> {
        let check = DirectCheck::of(&["CMD-SHELL".into(), line.into()])?;
        Some((check.port, check.protocol(), check.probe(([127, 0, 0, 1], 1).into()).healthcheck))
    }

    #[test]
    fn the_usual_checks_are_recognised_with_their_ports() {
        let get = |port, path: &str| Some((port, Protocol::Http, Some(path.into())));
        assert_eq!(
            in_shell("pg_isready -U $POSTGRES_USER -d app"),
            Some((5432, Protocol::Postgres, None))
        );
        assert_eq!(
            in_shell("/usr/bin/pg_isready -p 5433 || exit 1"),
            Some((5433, Protocol::Postgres, None))
        );
        assert_eq!(in_shell("redis-cli --raw ping"), Some((6379, Protocol::Tcp, None)));
        assert_eq!(
            in_shell("curl -fsS 'http://localhost:3000/up?a=1' >/dev/null 2>&1"),
            get(3000, "/up?a=1")
        );
        assert_eq!(in_shell("wget -q --spider 127.0.0.1"), get(80, "/"));
    }

    #[test]
    fn a_check_that_asks_more_or_elsewhere_is_left_to_docker() {
        let lines = [
            "pg_isready && psql -c 'table users'",
            "pg_isready -p $PGPORT",
            "curl -s localhost/up | grep ok",
            "curl -f https://localhost/up",
            "curl -f http://db/up",
            "curl -f http://localhost:$PORT/up",
            "redis-cli get ready",
            "test -f /ready",
            "",
        ];
        for line in lines {
            assert_eq!(in_shell(line), None, "{line}");
        }
        assert_eq!(DirectCheck::of(&["NONE".into()]), None);
    }
}
