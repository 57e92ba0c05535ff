//! The manual's worked examples, with its own YAML and its own output.

use super::*;

/// The blocks of one language in a page.
fn blocks(page: &str, language: &str) -> Vec<String> {
    let text = std::fs::read_to_string(project_file(page)).unwrap();
    text.split("```").filter_map(|block| Some(block.strip_prefix(&format!("{language}\n"))?.to_owned())).collect()
}

/// Runs the block's command until it prints the block's lines, whatever the spacing and the times.
#[track_caller]
fn wait_to_see(bed: &Bed, block: &str) {
    let plain = |line: &str| line.split_whitespace().filter(|word| !word.ends_with("Z.")).collect::<Vec<_>>().join(" ");
    let (command, shown) = block.split_once('\n').unwrap();
    let arguments: Vec<&str> = command.split(' ').skip(2).collect();
    let expected: Vec<String> = shown.lines().filter(|line| *line != "...").map(plain).collect();
    until_equal(String::new(), || {
        let printed = outcome(&mut bed.command(&arguments)).1;
        let has = |line: &String| printed.lines().any(|printed| plain(printed) == *line);
        if expected.iter().all(has) { String::new() } else { printed }
    });
}

#[test]
fn the_manual_shows_what_a_canary_ring_a_window_a_rollback_and_a_pin_do() {
    let bed = bed();
    let [[ring, night], [pin, gpu]] = ["rollouts", "policies"].map(|page| {
        <[String; 2]>::try_from(blocks(&format!("docs/{page}.md"), "yaml")).unwrap().map(|policy| yaml(&policy))
    });
    let [canary, window, rollback] = blocks("docs/rollouts.md", "console").try_into().unwrap();
    let (_operator, _agents) = running(&bed, &["lab", "oslo", "shop-1", "shop-2", "depot"], &[]);
    label(&bed, "lab", json!({"ring": "canary"}));
    [ring, pin, gpu].into_iter().for_each(|policy| drop(bed.management.create(policy)));
    wait_for_rollout(&bed, "Complete", [5, 0, 0, 0, 0]);

    bed.configure(json!({"agentImage": BROKEN}));
    until("it has failed", || rollout(&bed)["phase"] == "RolledBack");
    wait_to_see(&bed, &rollback);
    bed.configure(json!({"agentImage": NEXT_IMAGE}));
    wait_to_see(&bed, &canary);

    // The test may run in the manual's night, so its window moves to the other side of the clock.
    let (mut night, hour) = (night, jiff::Timestamp::now().as_second() / 3600 % 24);
    night["spec"]["windows"][0]["schedule"] = format!("0 {} * * *", (hour + 12) % 24).into();
    bed.management.create(night);
    label(&bed, "shop-1", json!({"site": "shop"}));
    wait_to_see(&bed, &window);

    bed.configure(json!({"agentImage": IMAGE}));
    label(&bed, "oslo", json!({"site": "oslo"}));
    wait_to_see(&bed, &blocks("docs/policies.md", "console")[0]);
}
