//! This is the memory of many connections: idle ones, ones whose request is held, and quiet
//! WebSockets.

use anyhow::{Result, ensure};
use rouse_testkit::http::Connection;

use crate::peers::{HAPROXY, NGINX};
use crate::testbed::{Backend, Contender, SMALL_BODY, Setup, Testbed, get};
use crate::{machine, report, streams};

const COUNT: u32 = 10_000;
/// There are fewer of these, since each takes two of the proxy's descriptors.
const WEBSOCKETS: u32 = 4000;

pub fn run() -> Result<()> {
    let testbed = Testbed::with_peers(Setup::plain(Backend::Nginx), &[NGINX, HAPROXY])?;
    let mut rows = Vec::new();
    for contender in &testbed.contenders {
        let (kib, _clients) =
            open_all(contender, COUNT, |client| answered(client.send(get("/", ""))), || {})?;
        rows.push((format!("Idle after one request, {}", contender.name), kib));
    }
    drop(testbed);

    let testbed = Testbed::with_rouse_alone(&format!("queue_depth = {COUNT}"), "")?;
    testbed.site.put_to_sleep("api");
    testbed.site.write("hold", "");
    let ask = |client: &mut Connection| {
        client.send(get("/", ""));
        Ok(())
    };
    let (held, mut clients) =
        open_all(&testbed.contenders[0], COUNT, ask, || testbed.site.await_held(COUNT))?;
    std::fs::remove_file(testbed.site.path("hold"))?;
    clients.iter_mut().try_for_each(answered)?;

    let idle = rows[0].1;
    rows.push(("Held by Rouse, and then all answered".into(), held));
    drop((clients, testbed));

    let testbed = Testbed::with_peers(Setup::plain(Backend::Streams), &[NGINX, HAPROXY])?;
    let rouses_row = rows.len();
    for contender in &testbed.contenders {
        let (kib, _clients) = open_all(contender, WEBSOCKETS, open_websocket, || {})?;
        rows.push((format!("A quiet WebSocket after one message, {}", contender.name), kib));
    }
    let websocket = rows[rouses_row].1;
    report::table(
        &format!("{COUNT} connections, or {WEBSOCKETS} WebSockets"),
        ["", "KiB each"],
        rows.into_iter().map(|(what, kib)| [what, format!("{kib:.1}")]),
    );
    report::goal(
        "at most 2 KiB idle, and under 32 KiB held",
        format!("{idle:.1} and {held:.1} KiB"),
        idle <= 2.0 && held < 32.0,
    );
    report::goal("a quiet WebSocket under 16 KiB", format!("{websocket:.1} KiB"), websocket < 16.0);
    Ok(())
}

fn open_websocket(client: &mut Connection) -> Result<()> {
    ensure!(client.send(streams::handshake()).try_response()?.status == 101, "it did not switch");
    let echo = streams::echo();
    ensure!(client.send(streams::message()).bytes(echo.len()) == echo, "the echo was wrong");
    Ok(())
}

/// Opens `count` connections and has `then` use each. Returns by how many KiB each has made the proxy grow.
fn open_all(
    contender: &Contender,
    count: u32,
    then: impl Fn(&mut Connection) -> Result<()>,
    settle: impl FnOnce(),
) -> Result<(f64, Vec<Connection>)> {
    let before = machine::resident_mib(&contender.pids);
    let open = |_| {
        let mut client = Connection::try_open(contender.addresses.plain)?;
        then(&mut client).map(|()| client)
    };
    let clients = (0..count).map(open).collect::<Result<_>>()?;
    settle();
    Ok(((machine::resident_mib(&contender.pids) - before) * 1024.0 / f64::from(count), clients))
}

fn answered(client: &mut Connection) -> Result<()> {
    let response = client.try_response()?;
    ensure!(response.status == 200 && response.text() == SMALL_BODY, "the answer was {response:?}");
    Ok(())
}
