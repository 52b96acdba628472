//! This is a server that starts in about a millisecond, so that what is measured is the gateway.

use std::env;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use anyhow::Result;
use listenfd::ListenFd;

/// Returns this program's command line.
pub fn command() -> Result<Vec<String>> {
    Ok(vec![env::current_exe()?.display().to_string(), "--serve".into()])
}

/// Answers GETs with `$VERSION`, after `$WORK_MS`.
pub fn serve() -> Result<()> {
    let work = Duration::from_millis(env::var("WORK_MS").map_or(Ok(0), |text| text.parse())?);
    let version = env::var("VERSION").unwrap_or_default();
    let listener = match ListenFd::from_env().take_tcp_listener(0)? {
        Some(handed) => handed,
        None => TcpListener::bind((env::var("HOST")?, env::var("PORT")?.parse()?))?,
    };
    let since = jiff::Timestamp::now();
    let length = version.len();
    let response = format!(
        "HTTP/1.1 200 OK\r\nListening-Since: {since}\r\nContent-Length: {length}\r\n\r\n{version}"
    );
    std::thread::scope(|scope| {
        loop {
            let (stream, _) = listener.accept()?;
            let response = &response;
            scope.spawn(move || answer(&stream, response, work));
        }
    })
}

fn answer(mut stream: &TcpStream, response: &str, work: Duration) -> io::Result<()> {
    for line in BufReader::new(stream).lines() {
        if line?.is_empty() {
            std::thread::sleep(work);
            stream.write_all(response.as_bytes())?;
        }
    }
    Ok(())
}
