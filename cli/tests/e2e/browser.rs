//! This is Chromium, driven through its DevTools protocol.

use std::net::TcpStream;
use std::path::Path;
use std::process::Command;

use rouse_testkit::process::Running;
use rouse_testkit::{Site, TIMEOUT, eventually, http};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};
use serde_json::{Value, json};
use tungstenite::{Message, WebSocket};

pub struct Browser {
    page: WebSocket<TcpStream>,
    /// These are errors of scripts, and what the page's policy has blocked.
    pub complaints: Vec<String>,
    _process: Running,
}

impl Browser {
    /// Starts a browser that can reach the site and the address in `url`, and nothing else.
    pub fn open(chromium: &Path, site: &Site, url: &str) -> Self {
        let mut command = Command::new(chromium);
        command.args([
            "--headless",
            "--disable-gpu",
            "--no-first-run",
            "--remote-debugging-port=0",
            "--disable-quic",
        ]);
        command.args([
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-sync",
            "--no-proxy-server",
            "--ignore-certificate-errors",
        ]);
        command.args(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
        command.arg(format!("--user-data-dir={}", site.path("profile").display()));
        let host = url.split(['/', ':']).nth(3).unwrap();
        let address = host.parse().unwrap_or(site.listen.ip());
        command.arg(format!(
            "--host-resolver-rules=MAP *.localhost {}, MAP * ~NOTFOUND, EXCLUDE 127.*, EXCLUDE {address}",
            site.listen.ip()
        ));
        let _process = without_netlink(|| site.spawn(command.arg("about:blank")));
        let mut found = None;
        eventually("the browser has a page", || {
            let port = site
                .read("profile/DevToolsActivePort")
                .lines()
                .next()
                .and_then(|line| line.parse::<u16>().ok());
            found = port.and_then(|port| {
                let targets = http::get(([127, 0, 0, 1], port).into(), "/json")?.json();
                Some((port, targets.as_array()?.iter().find(|target| target["type"] == "page")?["webSocketDebuggerUrl"].as_str()?.to_owned()))
            });
            found.is_some()
        });
        let (port, address) = found.unwrap();
        let socket = TcpStream::connect(("127.0.0.1", port)).unwrap();
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        let mut browser = Self {
            page: tungstenite::client(address, socket).unwrap().0,
            complaints: Vec::new(),
            _process,
        };
        for method in ["Runtime.enable", "Log.enable"] {
            browser.call(method, json!({}));
        }
        browser.call("Page.navigate", json!({ "url": url }));
        browser
    }

    pub fn call(&mut self, method: &str, params: Value) -> Value {
        self.page
            .send(Message::text(json!({ "id": 1, "method": method, "params": params }).to_string()))
            .unwrap();
        loop {
            let mut message: Value =
                serde_json::from_slice(&self.page.read().unwrap().into_data()).unwrap();
            if message["id"] == 1 {
                return message["result"].take();
            } else if message["method"] == "Runtime.exceptionThrown"
                || message["params"]["entry"]["source"] == "security"
            {
                self.complaints.push(message.to_string());
            }
        }
    }

    /// Returns the expression's value, or null if it throws.
    pub fn evaluate(&mut self, expression: &str) -> Value {
        self.call(
            "Runtime.evaluate",
            json!({ "expression": expression, "returnByValue": true, "awaitPromise": true }),
        )["result"]["value"]
            .take()
    }

    #[track_caller]
    pub fn await_text(&mut self, selector: &str, text: &str) {
        let shown = format!("document.querySelector({selector:?}).textContent");
        eventually(&format!("{selector} shows {text:?}"), || {
            self.evaluate(&shown).as_str().is_some_and(|shown_text| shown_text.contains(text))
        });
    }

    /// Uses the keyboard alone: Tab until what says `label` has the focus, and then Enter.
    #[track_caller]
    pub fn choose(&mut self, label: &str) {
        eventually(&format!("{label} has the focus"), || {
            self.press("Tab", 9, "");
            self.evaluate("document.activeElement.textContent") == label
        });
        self.press("Enter", 13, "\r");
    }

    /// Opens another page of the dashboard.
    pub fn go(&mut self, page: &str) {
        self.evaluate(&format!("location.hash = {page:?}"));
    }

    /// Scrolls an element into view, and returns where its middle is in the window.
    pub fn place_of(&mut self, selector: &str) -> [f64; 2] {
        let element = format!("document.querySelector({selector:?})");
        self.evaluate(&format!("{element}.scrollIntoView({{ block: 'nearest' }})"));
        let middle = "({ x, y, width, height }) => [x + width / 2, y + height / 2]";
        serde_json::from_value(
            self.evaluate(&format!("({middle})({element}.getBoundingClientRect())")),
        )
        .unwrap()
    }

    pub fn click(&mut self, [x, y]: [f64; 2]) {
        for kind in ["mousePressed", "mouseReleased"] {
            let event = json!({ "type": kind, "x": x, "y": y, "button": "left", "clickCount": 1 });
            self.call("Input.dispatchMouseEvent", event);
        }
    }

    pub fn press(&mut self, key: &str, code: u8, text: &str) {
        for kind in ["keyDown", "keyUp"] {
            self.call(
                "Input.dispatchKeyEvent",
                json!({ "type": kind, "key": key, "windowsVirtualKeyCode": code, "text": text }),
            );
        }
    }

    pub fn write(&mut self, text: &str) {
        self.call("Input.insertText", json!({ "text": text }));
    }
}

/// Starts a process that cannot watch the machine's network interfaces. Chromium fails every request that is under way
/// when one comes or goes, as they do all the time under the tests on Docker, and has no flag against that.
fn without_netlink(spawn: impl FnOnce() -> Running + Send) -> Running {
    let family = libc::AF_NETLINK as u64;
    let is_netlink =
        SeccompCondition::new(0, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, family).unwrap();
    let rules = [(libc::SYS_socket, vec![SeccompRule::new(vec![is_netlink]).unwrap()])];
    let refusal = SeccompAction::Errno(libc::EAFNOSUPPORT as u32);
    let architecture = std::env::consts::ARCH.try_into().unwrap();
    let filter =
        SeccompFilter::new(rules.into(), SeccompAction::Allow, refusal, architecture).unwrap();
    // The filter stays on the thread that applies it, and on what that starts.
    let filtered = || {
        seccompiler::apply_filter(&BpfProgram::try_from(filter).unwrap()).unwrap();
        spawn()
    };
    std::thread::scope(|scope| scope.spawn(filtered).join().unwrap())
}
