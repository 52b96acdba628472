//! This makes a real PostgreSQL for a test, and talks to it with psql.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use rouse_testkit::Site;
use rouse_testkit::docker::own_user;
use rouse_testkit::process::{Signal, program, signal};
use rustix::process::geteuid;

#[derive(Clone)]
pub struct Database {
    pub name: String,
    pub data: PathBuf,
    programs: PathBuf,
    platform_keys: String,
    /// A container is given its user, and could not change it.
    is_in_container: bool,
}

/// This is a psql that stays connected.
pub struct Session(Child, BufReader<std::process::ChildStdout>);

impl Database {
    /// Makes a cluster with a database of the service's own name, or returns `None` if a program is missing.
    pub fn new(site: &Site, name: &str) -> Option<Self> {
        let programs = program("pg_ctl")?.canonicalize().unwrap().parent()?.into();
        fs::set_permissions(site.path(""), Permissions::from_mode(0o777)).unwrap();
        let platform_keys = site.platform_keys(&Self::owner());
        let is_in_container = site.sandbox.is_some();
        let database = Self {
            name: name.into(),
            data: site.path(name),
            programs,
            platform_keys,
            is_in_container,
        };
        database.run("initdb", "--no-sync --auth=trust --username=postgres");
        // The gateway comes to a container from its network's first address.
        let rules = database.data.join("pg_hba.conf");
        fs::write(&rules, fs::read_to_string(&rules).unwrap() + "host all all samenet trust\n")
            .unwrap();
        let create =
            format!("echo 'create database {name}' | \"$@\" --single -F -D {name} postgres");
        let mut shell = Command::new("sh");
        shell
            .args(["-c", &create, "sh"])
            .args(database.command("postgres"))
            .current_dir(site.path(""));
        assert!(shell.output().unwrap().status.success());
        Some(database)
    }

    /// Returns a second cluster with the same contents, which is quicker than making one.
    pub fn copy(&self, data: PathBuf) -> Self {
        assert!(Command::new("cp").arg("-a").args([&self.data, &data]).status().unwrap().success());
        Self { data, ..self.clone() }
    }

    /// Returns the service's tables, with more keys for its own and for `serverless`.
    pub fn service(&self, keys: &str, serverless: &str) -> String {
        let (name, command) = (&self.name, self.server());
        let platform_keys = &self.platform_keys;
        format!(
            "[services.{name}]\ncommand = {command:?}\nprotocol = \"postgres\"\n{platform_keys}{keys}\n[services.{name}.serverless]\n{serverless}\n"
        )
    }

    pub fn server(&self) -> Vec<String> {
        let arguments =
            ["-D", self.data.to_str().unwrap(), "-h", "$(HOST)", "-p", "$(PORT)", "-k", ""];
        let mut command = self.command("postgres");
        if self.is_in_container {
            command.drain(..command.len() - 1);
        }
        [command, arguments.map(String::from).into()].concat()
    }

    /// Returns the user that the data belongs to, as `USER:GROUP`.
    pub fn owner() -> String {
        if geteuid().is_root() { "65534:65534".into() } else { own_user() }
    }

    /// Returns the id of the server's first process on this machine. Its own file has the one in its container.
    pub fn postmaster(&self) -> i32 {
        let processes = procfs::process::all_processes().unwrap().flatten();
        let own = processes.filter(|process| {
            process.cmdline().is_ok_and(|words| {
                words.first().is_some_and(|program| program.ends_with("/postgres"))
                    && words.iter().any(|word| self.data.as_os_str() == word.as_str())
            })
        });
        own.flat_map(|process| process.stat())
            .min_by_key(|stat| (stat.starttime, stat.pid))
            .unwrap()
            .pid
    }

    pub fn add_settings(&self, lines: &str) {
        let mut file =
            fs::File::options().append(true).open(self.data.join("postgresql.conf")).unwrap();
        writeln!(file, "{lines}").unwrap();
    }

    pub fn offer_tls(&self) {
        let arguments = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=db -out server.crt -keyout server.key";
        let words = as_owner(&program("openssl").unwrap());
        let mut openssl = Command::new(&words[0]);
        assert!(
            openssl
                .args(&words[1..])
                .args(arguments.split(' '))
                .current_dir(&self.data)
                .output()
                .unwrap()
                .status
                .success()
        );
        self.add_settings("ssl = on");
    }

    pub fn was_shut_down_cleanly(&self) -> bool {
        self.run("pg_controldata", "").contains(" shut down\n")
    }

    /// Returns what psql printed, as an error if it failed. `options` are those of a connection string.
    pub fn query(&self, address: SocketAddr, options: &str, sql: &str) -> Result<String, String> {
        let output = self.psql(address, options).args(["--command", sql]).output().unwrap();
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim().to_owned();
        if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
    }

    /// Returns the words of a command that prints a query's answer.
    pub fn query_command(&self, address: SocketAddr, sql: &str) -> Vec<String> {
        let psql = self.psql(address, "");
        let words = [psql.get_program()]
            .into_iter()
            .chain(psql.get_args())
            .map(|word| word.display().to_string());
        words.chain(["--command".into(), sql.into()]).collect()
    }

    pub fn session(&self, address: SocketAddr, options: &str) -> Session {
        let mut psql = Command::new("sh");
        let real = self.psql(address, options);
        psql.args(["-c", "exec \"$@\" 2>&1", "sh"]).arg(real.get_program()).args(real.get_args());
        let mut child = psql.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let output = BufReader::new(child.stdout.take().unwrap());
        Session(child, output)
    }

    fn psql(&self, address: SocketAddr, options: &str) -> Command {
        let (host, port) = (address.ip(), address.port());
        let target = format!(
            "hostaddr={host} port={port} user=postgres dbname={} connect_timeout=60 {options}",
            self.name
        );
        let mut command = Command::new(self.programs.join("psql"));
        command.args(["--no-psqlrc", "--no-align", "--tuples-only", "--quiet", &target]);
        command
    }

    fn command(&self, program: &str) -> Vec<String> {
        as_owner(&self.programs.join(program))
    }

    fn run(&self, program: &str, arguments: &str) -> String {
        let words = self.command(program);
        let mut command = Command::new(&words[0]);
        command
            .args(&words[1..])
            .args(arguments.split_whitespace())
            .arg(&self.data)
            .current_dir("/");
        let output = command.env("LC_ALL", "C").output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }
}

/// PostgreSQL does not run as root, and the test cluster runs every pod as the tests' own user.
fn as_owner(program: &std::path::Path) -> Vec<String> {
    let prefix =
        if geteuid().is_root() { "setpriv --reuid=65534 --regid=65534 --clear-groups" } else { "" };
    prefix.split_whitespace().map(String::from).chain([program.display().to_string()]).collect()
}

impl Session {
    pub fn send(&mut self, sql: &str) {
        writeln!(self.0.stdin.as_ref().unwrap(), "{sql};").unwrap();
    }

    pub fn line(&mut self) -> String {
        let mut line = String::new();
        self.1.read_line(&mut line).unwrap();
        line.trim().into()
    }

    pub fn ask(&mut self, sql: &str) -> String {
        self.send(sql);
        self.line()
    }

    /// Does what Ctrl-C does, which is to send a cancel request.
    pub fn interrupt(&self) {
        signal(self.0.id().cast_signed(), Signal::INT);
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
