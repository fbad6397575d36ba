//! The gateway's rules about hosts and addresses, with no traffic.

use pinfold_policy::network::{Endpoint, GatewayRules};

fn rules(allow: &[&str], deny: &[&str]) -> GatewayRules {
    let json = serde_json::json!({ "allow": allow, "deny": deny, "reads": [], "tunnels": [], "resolve": {} });
    serde_json::from_value(json).unwrap()
}

fn may_dial(rules: &GatewayRules, to: &str, address: &str) -> bool {
    rules.may_dial(&to.parse().unwrap(), address.parse().unwrap())
}

#[test]
fn the_hosts_own_addresses_are_refused_in_any_spelling() {
    let own = "127.0.0.1 127.9.9.9 0.0.0.0 169.254.169.254 100.100.100.200 224.0.0.1 ::1 :: ::ffff:127.0.0.1 \
        ::ffff:169.254.169.254 64:ff9b::7f00:1 fe80::1 fd00:ec2::254";
    let open = rules(&["*", "site.test"], &[]);
    assert!(
        own.split(' ')
            .all(|address| !may_dial(&open, "site.test:80", address))
    );
    assert!(
        ["192.0.2.1", "10.0.0.1", "2001:db8::1"]
            .iter()
            .all(|address| may_dial(&open, "site.test:80", address))
    );
}

#[test]
fn naming_an_address_opens_only_that_one() {
    let named = rules(&["*", "127.0.0.1:81", "localhost:82"], &["192.0.2.1"]);
    assert!(
        may_dial(&named, "site.test:81", "127.0.0.1") && may_dial(&named, "localhost:82", "::1")
    );
    assert!(
        !may_dial(&named, "site.test:82", "127.0.0.1")
            && !may_dial(&named, "localhost:83", "127.0.0.1")
    );
    assert!(!may_dial(&named, "site.test:80", "192.0.2.1"));
}

#[test]
fn patterns_match_whole_labels_and_deny_wins() {
    let narrow = rules(&["*.a.test", "b.test:443"], &["bad.a.test"]);
    let admits = |to: &str| narrow.admits(&to.parse().unwrap());
    assert!(
        ["x.a.test:80", "X.Y.A.test.:443", "b.test:443"]
            .into_iter()
            .all(admits)
    );
    assert!(
        !["a.test:80", "xa.test:80", "b.test:80", "BAD.a.test.:80"]
            .into_iter()
            .any(admits)
    );
}

#[test]
fn a_number_that_a_resolver_would_take_for_an_address_is_no_name() {
    for text in ["2130706433:80", "0x7f.1:80", "127.1:80", "0177.0.0.1:80"] {
        assert!(text.parse::<Endpoint>().is_err(), "{text}");
    }
}
