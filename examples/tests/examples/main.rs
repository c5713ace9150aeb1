//! Runs the examples as a user does.

mod trainer_generator;

use std::process::Command;

/// `cargo test` builds the examples next to the tests, unless it is told to build only certain
/// targets.
fn example(name: &str) -> Command {
    let this_test = std::env::current_exe().unwrap();
    let profile_folder = this_test.ancestors().nth(2).unwrap();
    let path = profile_folder.join("examples").join(name);

    assert!(
        path.exists(),
        "build it first: cargo build --example {name}"
    );
    Command::new(path)
}
