//! Gives each check seeded inputs.

use proptest::prelude::*;

fn seed(path: &str) -> Vec<u8> {
    std::fs::read(format!("{}/{path}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

/// A file with a few of its stretches replaced.
fn damaged(path: &str) -> impl Strategy<Value = String> {
    let original = String::from_utf8(seed(path)).unwrap();
    let edit = (any::<prop::sample::Index>(), 0..12_usize, r#"[-:\[\]{},&*!|>'"\#?~ \n\t\r0a]{0,4}|\PC"#);
    prop::collection::vec(edit, 0..4).prop_map(move |edits| {
        let mut text: Vec<char> = original.chars().collect();
        for (at, length, new) in edits {
            let start = at.index(text.len());
            text.splice(start..text.len().min(start + length), new.chars());
        }
        text.into_iter().collect()
    })
}

proptest! {
    #![proptest_config(crate::testing::seeded(512))]

    #[test]
    fn durations(text in "[-+]?([0-9.]{0,22}(ns|us|ms|s|m|h|d|é)?){0,3}") {
        super::duration(&text);
    }

    #[test]
    fn quantities(text in "[-+]?[0-9.]{0,40}([numkMGTPE]|[KMGTPE]i|e-?[0-9]{1,5}|é)?") {
        super::quantity(&text);
    }

    #[test]
    fn configs(text in damaged("fuzz/seeds/config/config.yaml")) {
        super::config(&text);
    }

    #[test]
    fn kubeconfigs(text in damaged("fuzz/seeds/kubeconfig/kubeconfig.yaml")) {
        super::kubeconfig(&text);
    }

    #[test]
    fn files(text in damaged("fuzz/seeds/file/objects.yaml")) {
        super::file(text.as_bytes());
    }

    #[test]
    fn images(text in damaged("fuzz/seeds/image/image")) {
        super::image(&text);
    }

    #[test]
    fn addresses(text in damaged("fuzz/seeds/address/addresses")) {
        super::address(&text);
    }

    #[test]
    fn windows(text in damaged("fuzz/seeds/window/window")) {
        super::window(&text);
    }

    #[test]
    fn pod_templates(text in damaged("fuzz/seeds/pod_template/patch.json")) {
        super::pod_template(&text);
    }

    #[test]
    fn objects(text in prop_oneof![damaged("fuzz/seeds/object/cluster.json"), damaged("fuzz/seeds/object/bundle.json")]) {
        super::object(&text);
    }

    #[test]
    fn releases(text in damaged("fuzz/seeds/release/release.json")) {
        super::release(&text);
    }

    #[test]
    fn replies(text in prop_oneof![damaged("fuzz/seeds/reply/status.json"), damaged("fuzz/seeds/reply/page.html")]) {
        super::reply(text.as_bytes());
    }

    #[test]
    fn certificates(edits in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 0..3)) {
        let mut der = seed("fuzz/seeds/certificate/server.der");
        edits.into_iter().for_each(|(at, byte)| *at.get_mut(&mut der) = byte);
        super::certificate(&der);
    }
}
