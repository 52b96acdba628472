//! This is a way to the Docker engine that notes each call, can be cut, can be silent about a container, and can pose as
//! another version of the API.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::ops::RangeInclusive;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::Arc;
use std::thread;

use parking_lot::{Condvar, Mutex};
use serde_json::json;
use tempfile::TempDir;

pub struct SocketProxy {
    directory: TempDir,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    is_cut: bool,
    has_ended: bool,
    /// These are the minor versions of the API that are served, if not the engine's own.
    versions: Option<RangeInclusive<u32>>,
    /// A call that names this container waits.
    silent_about: Option<String>,
    silence_changed: Arc<Condvar>,
    calls: Vec<String>,
    clients: Vec<UnixStream>,
}

impl SocketProxy {
    pub fn start() -> Self {
        let proxy = Self { directory: tempfile::tempdir().unwrap(), state: Arc::default() };
        let listener = UnixListener::bind(proxy.path()).unwrap();
        let (state, engine) = (proxy.state.clone(), super::engine_socket());
        thread::spawn(move || {
            for client in listener.incoming().flatten().take_while(|_| !state.lock().has_ended) {
                let (state, engine) = (state.clone(), engine.clone());
                thread::spawn(move || {
                    let _ = serve(&client, &engine, &state);
                    let _ = client.shutdown(Shutdown::Both);
                    state.lock().clients.retain(|other| (&*other).write(&[]).is_ok());
                });
            }
        });
        proxy
    }

    /// Returns a value for `DOCKER_HOST`.
    pub fn host(&self) -> String {
        format!("unix://{}", self.path().display())
    }

    /// While the way is cut, every connection is dropped.
    pub fn set_open(&self, is_open: bool) {
        let mut state = self.state.lock();
        state.is_cut = !is_open;
        for client in state.clients.iter().filter(|_| !is_open) {
            let _ = client.shutdown(Shutdown::Both);
        }
    }

    /// Calls about the container with this id wait, as they do while the engine starts it or cleans up after it.
    pub fn set_silent_about(&self, container_id: Option<&str>) {
        let mut state = self.state.lock();
        state.silent_about = container_id.map(String::from);
        state.silence_changed.notify_all();
    }

    /// From now on, only a call that names one of the versions from 1.`start` to 1.`end` is served.
    pub fn pose_as(&self, versions: RangeInclusive<u32>) {
        self.state.lock().versions = Some(versions);
    }

    /// Returns the method and the path of each call so far.
    pub fn calls(&self) -> Vec<String> {
        self.state.lock().calls.clone()
    }

    fn path(&self) -> PathBuf {
        self.directory.path().join("docker.sock")
    }
}

impl Drop for SocketProxy {
    fn drop(&mut self) {
        self.set_open(false);
        self.set_silent_about(None);
        self.state.lock().has_ended = true;
        let _ = UnixStream::connect(self.path());
    }
}

/// Passes on one call. The engine is asked to close after it, so that no further one can slip through unseen.
fn serve(mut client: &UnixStream, engine: &PathBuf, state: &Mutex<State>) -> io::Result<()> {
    let mut from_client = BufReader::new(client);
    let head = read_head(&mut from_client)?;
    let [method, target, rest] = head.splitn(3, ' ').collect::<Vec<_>>()[..] else { return Ok(()) };
    let versions = {
        let mut state = state.lock();
        if state.is_cut {
            return Ok(());
        }
        state.calls.push(format!("{method} {}", target.split('?').next().unwrap()));
        state.clients.push(client.try_clone()?);
        state.silence_changed.clone().wait_while(&mut state, |state| {
            state.silent_about.as_ref().is_some_and(|id| target.contains(id))
        });
        state.versions.clone()
    };
    let asked = target.strip_prefix("/v1.").and_then(|rest| rest.split_once('/'));
    let target = match (&versions, asked) {
        (None, _) => target.to_owned(),
        (Some(versions), Some((minor, path))) if versions.contains(&minor.parse().unwrap()) => {
            format!("/{path}")
        }
        (Some(versions), _) => {
            let (status, body) = match target {
                "/version" => (
                    200,
                    json!({ "ApiVersion": format!("1.{}", versions.end()), "MinAPIVersion": format!("1.{}", versions.start()) }),
                ),
                _ => (400, json!({ "message": "client version is not supported" })),
            };
            return write!(
                client,
                "HTTP/1.1 {status} \r\nContent-Type: application/json\r\nConnection: close\r\n\r\n{body}"
            );
        }
    };
    let engine = UnixStream::connect(engine)?;
    write!(&engine, "{method} {target} {}", rest.replacen("\r\n", "\r\nConnection: close\r\n", 1))?;
    thread::scope(|scope| {
        scope.spawn(|| {
            let _ = copy(&mut from_client, &engine);
            engine.shutdown(Shutdown::Both)
        });
        let mut answer = || {
            let mut from_engine = BufReader::new(&engine);
            let mut head = read_head(&mut from_engine)?;
            // From 1.42 the engine says so when output is in frames, as it is for every container of the tests.
            if versions.as_ref().is_some_and(|versions| *versions.end() >= 42) {
                head = head.replace("vnd.docker.raw-stream", "vnd.docker.multiplexed-stream");
            }
            client.write_all(head.as_bytes())?;
            copy(&mut from_engine, client)
        };
        answer().and(client.shutdown(Shutdown::Both))
    })
}

fn read_head(reader: &mut impl BufRead) -> io::Result<String> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") && reader.read_line(&mut head)? > 0 {}
    Ok(head)
}

/// The standard library would splice, which keeps a socket locked against the other direction while it waits.
fn copy(reader: &mut impl Read, mut writer: &UnixStream) -> io::Result<()> {
    let mut bytes = [0; 16_384];
    while let count @ 1.. = reader.read(&mut bytes)? {
        writer.write_all(&bytes[..count])?;
    }
    Ok(())
}
