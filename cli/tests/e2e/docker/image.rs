//! This builds Rouse's own image, and covers the Compose file that runs it.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::process::Command;

use rouse_testkit::docker::{Sandbox, docker, engine_socket, output_of, own_user, state};
use rouse_testkit::{eventually, http};

use super::compose::Project;
use super::{await_container, create_labelled, docker_site, sandbox};
use crate::manual::in_project;

const ROUSE: &str = env!("CARGO_BIN_EXE_rouse");
/// A distroless base has these of the C libraries, beside the loader.
const BASE_LIBRARIES: [&str; 4] = ["libc.so", "libm.so", "libgcc_s.so", "ld-linux"];

/// Builds deploy/Dockerfile, and returns the image's name.
///
/// Neither base can be pulled. The one that runs has no more than a distroless one has. The one that builds has a
/// `cargo` which supplies the binary under test, since a release build would take longer than all the tests.
pub fn build_image(sandbox: &Sandbox) -> String {
    let builder = format!("{}/builder", sandbox.name);
    sandbox.import(&builder, &[], |root| {
        for program in ["/usr/bin/sh", "/usr/bin/mkdir", "/usr/bin/mv"] {
            for file in libraries_of(program).iter().map(String::as_str).chain([program]) {
                copy_into(root, file);
            }
        }
        copy_stripped_rouse(&root.join("built"));
        let script = "#!/bin/sh\ntest -f Cargo.lock && mkdir -p target/release && mv /built target/release/rouse\n";
        fs::write(root.join("usr/bin/cargo"), script).unwrap();
        fs::set_permissions(root.join("usr/bin/cargo"), Permissions::from_mode(0o755)).unwrap();
    });
    let arguments = ["--file=deploy/Dockerfile", &format!("--build-arg=BUILD_IMAGE={builder}")];
    build_on_stand_in(sandbox, &arguments, &in_project(""))
}

/// Builds deploy/Dockerfile.binary around the binary under test, and returns the image's name.
fn wrap_binary(sandbox: &Sandbox, context: &Path) -> String {
    fs::create_dir(context).unwrap();
    copy_stripped_rouse(&context.join("rouse"));
    build_on_stand_in(sandbox, &["--file=deploy/Dockerfile.binary"], context)
}

fn copy_stripped_rouse(target: &Path) {
    output_of(Command::new("strip").arg(ROUSE).arg("-o").arg(target));
}

fn build_on_stand_in(sandbox: &Sandbox, arguments: &[&str], context: &Path) -> String {
    let [base, image] = ["distroless", "rouse"].map(|name| format!("{}/{name}", sandbox.name));
    sandbox.import(&base, &["WORKDIR /home/nonroot", "ENV PATH=/usr/local/bin"], |root| {
        fs::create_dir_all(root.join("home/nonroot")).unwrap();
        let libraries = libraries_of(ROUSE).into_iter();
        for library in
            libraries.filter(|path| BASE_LIBRARIES.iter().any(|name| path.contains(name)))
        {
            copy_into(root, &library);
        }
    });
    let mut build = Command::new("docker");
    build.args(["build", "--force-rm", "--network=none", "--tag", &image]).args(arguments);
    build.arg(format!("--build-arg=RUNTIME_IMAGE={base}"));
    output_of(build.arg(context).current_dir(in_project("")));
    image
}

fn libraries_of(program: &str) -> Vec<String> {
    let listed = output_of(Command::new("ldd").arg(program));
    listed.split_whitespace().filter(|word| word.starts_with('/')).map(String::from).collect()
}

/// The root's `lib` and `lib64` are links into its `usr`.
fn copy_into(root: &Path, file: &str) {
    let target = root.join("usr").join(file.trim_start_matches("/usr").trim_start_matches('/'));
    fs::create_dir_all(target.parent().unwrap()).unwrap();
    fs::copy(file, target).unwrap();
}

#[test]
fn the_shipped_compose_file_wakes_its_application_from_a_container_and_can_give_it_back() {
    let Some(site) = docker_site() else { return };
    let Some(project) = Project::new(&site) else { return };
    let (sandbox, whoami, made) = (sandbox(&site), site.app("whoami"), site.app("made"));
    let cache = site.app("cache");
    site.configure(&(made.service("depends_on = [\"cache\"]", "") + &cache.service("", "")));
    fs::copy(in_project("deploy/compose.yaml"), site.path("compose.yaml")).unwrap();
    let (socket, label, listen) = (engine_socket(), sandbox.label(), site.listen);
    let overrides = format!(
        "services:
  rouse:
    image: {rouse}
    environment: {{ ROUSE_DOCKER_INSTALLATION: {installation}, ROUSE_CONFIG: {config:?} }}
    ports: !override ['{listen}:8082', '{admin}:9083']
    volumes: ['{socket}:/var/run/docker.sock', '{config}:{config}:ro']
  whoami:
    image: {base}
    user: '{user}'
    command: {command:?}
    environment: {{ HOST: 0.0.0.0, PORT: 80 }}
    volumes: {mounts:?}
networks: {{ default: {{ labels: [{label}] }} }}
volumes: {{ state: {{ labels: [{label}] }} }}
",
        rouse = wrap_binary(sandbox, &site.path("image")),
        admin = site.admin_listen,
        installation = sandbox.name,
        config = site.path("rouse.toml").display().to_string(),
        socket = socket.display(),
        base = sandbox.image,
        user = own_user(),
        command = whoami.command(),
        mounts = sandbox.mounts(&site.path("")),
    );
    site.write("compose.override.yaml", overrides);
    site.write(".env", format!("DOCKER_GID={}", socket.metadata().unwrap().gid()));
    project.run("up --detach");
    let visit = |host: &str, target| {
        http::get_from(listen, host, target).filter(|response| response.status == 200)
    };
    eventually("it serves", || visit("whoami.localhost", "/").is_some());

    let link = project.run("exec rouse rouse dashboard");
    let read_status = |headers: &str| {
        let request = http::head("GET", "127.0.0.1:9083", "/api/v1/status", headers);
        http::Connection::open(site.admin_listen).send(request).response().status
    };
    let token = link.strip_prefix("http://127.0.0.1:9083/").unwrap().rsplit('=').next().unwrap();
    assert_eq!(
        [read_status(""), read_status(&format!("Authorization: Bearer {token}\r\n"))],
        [401, 200]
    );

    let container = project.container("whoami");
    for _ in 0..2 {
        project.run("exec rouse rouse sleep whoami");
        assert_eq!(state(&container), "exited");
        assert!(visit("whoami.localhost", "/").unwrap().was_held());
    }
    assert_eq!(visit(&made.host(), "/call?to=CACHE").unwrap().pid(), cache.pids()[0]);

    // This one shares no network with Rouse, and publishes its port where only Rouse's network leads.
    let network = format!("{}_default", sandbox.name);
    let machine =
        docker(["network", "inspect", "--format={{(index .IPAM.Config 0).Gateway}}", &network]);
    let apart = site.app("apart");
    create_labelled(&site, &apart, &[], &[&format!("--publish={machine}::8080")]);
    eventually("it is found", || visit(&apart.host(), "/").is_some());

    for name in ["whoami", "apart"] {
        project.run(&format!("exec rouse rouse sleep {name}"));
    }
    project.run("stop rouse");
    assert_eq!(
        (made.count("term"), docker(["ps", "--quiet", "--filter", &format!("label={label}")])),
        (1, String::new())
    );
    project.run("run --rm rouse restore");
    await_container(&container, "running");
}
