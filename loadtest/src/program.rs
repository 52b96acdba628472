//! This is a server that starts in about a millisecond, so that what is measured is the gateway.

use std::env;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use anyhow::Result;
use listenfd::ListenFd;
use rouse_testkit::http;

/// Returns this program's command line.
pub fn command() -> Result<Vec<String>> {
    Ok(vec![env::current_exe()?.display().to_string(), "--serve".into()])
}

/// Listens after `$START_MS`, and answers GETs with `$VERSION` after `$WORK_MS`. With `$CALLS`, the answer of that
/// service follows.
pub fn serve() -> Result<()> {
    let time = |name| env::var(name).map_or(Ok(0), |text| text.parse()).map(Duration::from_millis);
    std::thread::sleep(time("START_MS")?);
    let work = time("WORK_MS")?;
    let version = env::var("VERSION").unwrap_or_default();
    let callee = env::var("CALLS").ok().map(|name| address_of(&name)).transpose()?;
    let listener = match ListenFd::from_env().take_tcp_listener(0)? {
        Some(handed) => handed,
        None => TcpListener::bind((env::var("HOST")?, env::var("PORT")?.parse()?))?,
    };
    let since = jiff::Timestamp::now();
    let respond = || {
        std::thread::sleep(work);
        let passed_on =
            callee.and_then(|address| http::get(address, "/")).map(|response| response.text());
        let body = version.clone() + &passed_on.unwrap_or_default();
        format!(
            "HTTP/1.1 200 OK\r\nListening-Since: {since}\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        )
    };
    std::thread::scope(|scope| {
        loop {
            let (stream, _) = listener.accept()?;
            scope.spawn(move || answer(&stream, respond));
        }
    })
}

fn address_of(service: &str) -> Result<SocketAddr> {
    let variable = |part| env::var(format!("{service}_SERVICE_{part}"));
    Ok(SocketAddr::new(variable("HOST")?.parse()?, variable("PORT")?.parse()?))
}

fn answer(mut stream: &TcpStream, respond: impl Fn() -> String) -> io::Result<()> {
    for line in BufReader::new(stream).lines() {
        if line?.is_empty() {
            stream.write_all(respond().as_bytes())?;
        }
    }
    Ok(())
}
