//! This measures the wake of three services that take 1, 2 and 3 s to start, where each calls the next.

use std::time::Instant;

use anyhow::{Result, ensure};

use crate::report::{self, Sample};
use crate::{machine, program};

const ROUNDS: u32 = 5;
/// Each has a title, and the names of its services from the one that is called first.
const ARRANGEMENTS: [(&str, &[&str]); 4] = [
    ("The slowest alone", &["alone3"]),
    ("One group", &["group1", "group2", "group3"]),
    ("Each depends on the next", &["chain1", "chain2", "chain3"]),
    ("One group, with the slowest called first", &["reverse3", "reverse2", "reverse1"]),
];

pub fn run() -> Result<()> {
    let site = crate::site()?;
    let tables: Result<String> = ARRANGEMENTS.iter().map(|(_, names)| tables(names)).collect();
    site.configure(&format!("profile = \"app\"\n{}", tables?));
    let _up = site.up();
    let put_to_sleep = |names: &[&str]| names.iter().for_each(|name| site.put_to_sleep(name));
    for (_, names) in ARRANGEMENTS {
        site.get_host(&format!("{}.test.localhost", names[0]));
        put_to_sleep(names);
    }

    let results = machine::interleave(ARRANGEMENTS.len(), ROUNDS, |side| {
        let (title, names) = ARRANGEMENTS[side];
        let began = Instant::now();
        let response = site.get_host(&format!("{}.test.localhost", names[0]));
        let took = began.elapsed().as_secs_f64();
        ensure!(
            response.was_held() && response.text() == names.concat(),
            "{title}: not every service answered"
        );
        put_to_sleep(names);
        Ok(took)
    })?;
    let ratio = |side: usize| {
        Sample::from_iter(results[side].iter().zip(&results[0]).map(|(took, alone)| took / alone))
    };
    let row = |(side, (title, _)): (usize, &(&str, _))| {
        [
            title.to_string(),
            Sample::from_iter(results[side].clone()).with_range(3),
            ratio(side).with_range(3),
        ]
    };
    let heads = ["Arrangement", "First answer, s", "Multiple of the slowest alone"];
    report::table(
        &format!("A stack's wake: median (range) of {ROUNDS} rounds"),
        heads,
        ARRANGEMENTS.iter().enumerate().map(row),
    );
    report::goal(
        "a group answers within 1.15 times its slowest member",
        ratio(1).with_range(3),
        ratio(1).median() <= 1.15,
    );
    Ok(())
}

/// A name is its arrangement's, and then how many seconds the service takes to start.
fn tables(names: &[&str]) -> Result<String> {
    let command = program::command()?;
    let table = |(index, name): (usize, &&str)| {
        let (arrangement, seconds) = name.split_at(name.len() - 1);
        let next = names.get(index + 1);
        let relation = match arrangement {
            "chain" => format!("depends_on = {:?}", next.as_slice()),
            _ => format!("group = \"{arrangement}\""),
        };
        let calls =
            next.map(|next| format!("env.CALLS = \"{}\"", next.to_uppercase())).unwrap_or_default();
        format!(
            "[services.{name}]\ncommand = {command:?}\n{relation}\n{calls}\nenv.VERSION = \"{name}\"\nenv.START_MS = \"{seconds}000\"\nserverless = {{}}\n"
        )
    };
    Ok(names.iter().enumerate().map(table).collect())
}
