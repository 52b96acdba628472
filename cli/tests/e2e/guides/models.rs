//! This follows the guide to swapping models, with llama.cpp and two tiny models.

use rouse_testkit::App;
use rouse_testkit::http::head;
use rouse_testkit::process::{is_alive, program};
use serde_json::json;

use super::{assert_nothing_was_refused, copy_example, run};
use crate::{site, under_load};

#[test]
fn two_models_take_turns_in_one_memory_budget_and_no_request_is_refused() {
    let Some(python) = program("llama-server").and(program("test-python")) else { return };
    let site = site();
    copy_example("models", &site);
    run(&site, &python, &format!("{} chat.gguf", App::script("tiny_model.py")));
    std::fs::copy(site.path("chat.gguf"), site.path("code.gguf")).unwrap();
    let _up = site.up();
    let ask = |name: &str| {
        // The weights are random, so a grammar keeps the answer to text.
        let body =
            json!({ "prompt": "Hello", "max_tokens": 2, "grammar": "root ::= \"hi\"" }).to_string();
        let length = format!("Content-Length: {}\r\n", body.len());
        let request = head("POST", &format!("{name}.models.localhost"), "/v1/completions", &length);
        let answer = site.connect().send(request + &body).response().json();
        assert_eq!(
            json!([answer["model"], answer["choices"][0]["text"]]),
            json!([format!("{name}.gguf"), "hi"])
        );
    };
    for name in ["chat", "code"] {
        site.put_to_sleep(&format!("models/{name}"));
    }

    let mut previous = None;
    for name in ["chat", "code"].repeat(2) {
        ask(name);
        assert!(!previous.is_some_and(is_alive), "both ran at once");
        let pid = site.status(&format!("models/{name}"))["instances"][0]["pid"].as_i64();
        previous = Some(pid.unwrap() as i32);
    }
    // One that never stops asking does not keep the other out.
    under_load(
        2,
        || ask("code"),
        || {
            for _ in 0..2 {
                site.await_state("models/code", "Running");
                ask("chat");
            }
        },
    );
    assert_nothing_was_refused(&site);
}
