//! Properties of the projection and the tool surface, over a model of a host.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use pinfold_policy::change::{Node, Rules, Status};
use pinfold_policy::harness::{Builtin, Surface, Tool};
use pinfold_policy::host::{Entry, Files, Host, Identity, Platform};
use pinfold_policy::posture::{GuardKind, Network};
use pinfold_policy::*;
use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::test_runner::{Config, RngSeed};

const WORKTREE: &str = "/home/u/work";
const FILES: [&str; 20] = [
    "/tmp/x",
    "/var/tmp/x",
    "/etc/shadow",
    "/usr/bin/git",
    "/run/docker.sock",
    "/home/u/.ssh/key",
    "/home/u/.ssh/config",
    "/home/u/.cache/item",
    "/home/u/.cargo/credentials",
    "/home/u/.claude/.credentials.json",
    "/home/u/.local/lib/module",
    "/home/u/data/set",
    "/home/u/work/.env",
    "/home/u/work/.git/HEAD",
    "/home/u/work/.git/config",
    "/home/u/work/.git/refs/heads/main",
    "/home/u/work/.git/refs/remotes/origin/main",
    "/home/u/work/.git/worktrees/other/HEAD",
    "/home/u/work/node_modules/.cache/item",
    "/home/u/work/src/main",
];

struct Model;

impl Files for Model {
    fn entry(&self, path: &Path) -> Entry {
        match FILES
            .iter()
            .map(Path::new)
            .find(|file| file.starts_with(path))
        {
            None => Entry::Absent,
            Some(file) if file != path => Entry::Folder,
            Some(file) if file.ends_with("docker.sock") => Entry::Socket,
            Some(_) => Entry::File,
        }
    }

    fn list(&self, folder: &Path, _: usize) -> Option<Vec<OsString>> {
        let inside = FILES
            .iter()
            .filter_map(|file| Path::new(file).strip_prefix(folder).ok()?.iter().next());
        Some(inside.map(Into::into).collect())
    }

    fn read(&self, file: &Path) -> Option<Vec<u8>> {
        file.ends_with(".git/config")
            .then(|| b"[remote \"origin\"]\nurl = /home/u/data".into())
    }
}

#[derive(Debug, Clone)]
struct Case {
    /// Lines under `[files]`, by key.
    files: BTreeMap<&'static str, Vec<&'static str>>,
    effects: BTreeMap<EffectClass, Decision>,
    space: SpaceTerms,
    request: Request,
    abi: u8,
}

#[derive(Debug, Clone)]
enum Restriction {
    ByPolicy(EffectClass, Decision),
    BySpace(EffectClass),
    ByRequest(EffectClass),
    ReadOnly(Mode),
    ProposeOnly,
    Listed(&'static str, &'static str),
    Unlisted(&'static str),
    NoPreset,
}

const OUTSIDE: [&str; 7] = [
    "~/data",
    "~/.ssh",
    "~/.ssh/config",
    "~/.cache",
    "~/.local",
    "~/.cargo/credentials",
    "/run/docker.sock",
];
const INSIDE: [&str; 5] = ["src", ".git", ".git/refs/remotes", "node_modules", ".env"];

fn classes(among: ClassSet) -> impl Strategy<Value = ClassSet> {
    subsequence(Vec::from(among), 0..3).prop_map(ClassSet::from)
}

prop_compose! {
    fn case()(
        writable in subsequence(&["~/data", "~/.local", "~/.cache"][..], 0..3),
        expose in subsequence(&OUTSIDE[..], 0..4),
        hide in subsequence(&OUTSIDE[..], 0..2),
        denied in [classes(ClassSet::ALL), classes(ClassSet::ALL), classes(ClassSet::ALL)],
        ask in classes(ClassSet::GATEWAY),
        mode in prop_oneof![Just(Mode::Chat), select(Mode::ALL)],
        autonomy in select(Autonomy::ALL),
        presets in subsequence(&["shell", "git-auth", "claude-code", "own"][..], 0..3),
        abi in 2..12u8,
    ) -> Case {
        Case {
            files: [("writable", writable), ("expose", expose), ("hide", hide), ("protect", vec![])].into(),
            effects: denied[0].iter().map(|class| (class, Decision::Deny)).collect(),
            space: SpaceTerms { mode, deny: denied[1], ask, autonomy },
            request: Request { deny: denied[2], presets: presets.into_iter().map(Into::into).collect(), ..Request::default() },
            abi,
        }
    }
}

fn restriction() -> impl Strategy<Value = Restriction> {
    use Restriction::*;
    prop_oneof![
        select(EffectClass::ALL).prop_map(|class| ByPolicy(class, Decision::Deny)),
        select(Vec::from(ClassSet::GATEWAY)).prop_map(|class| ByPolicy(class, Decision::Ask)),
        select(EffectClass::ALL).prop_map(BySpace),
        select(EffectClass::ALL).prop_map(ByRequest),
        select(&Mode::ALL[1..]).prop_map(ReadOnly),
        select(&OUTSIDE[..]).prop_map(|path| Listed("hide", path)),
        select(&INSIDE[..]).prop_map(|path| Listed("protect", path)),
        select(&["writable", "expose"][..]).prop_map(Unlisted),
        Just(ProposeOnly),
        Just(NoPreset),
    ]
}

impl Case {
    fn with(mut self, restriction: Restriction) -> Self {
        let add = |set: &mut ClassSet, class| *set = set.union(ClassSet::of(&[class]));
        match restriction {
            Restriction::ByPolicy(class, decision) => {
                let now = self.effects.entry(class).or_insert(decision);
                *now = decision.max(*now);
            }
            Restriction::BySpace(class) => add(&mut self.space.deny, class),
            Restriction::ByRequest(class) => add(&mut self.request.deny, class),
            Restriction::ReadOnly(mode) => self.request.mode = Some(mode),
            Restriction::ProposeOnly => self.space.autonomy = Autonomy::ProposeOnly,
            Restriction::Listed(key, path) => self.files.entry(key).or_default().push(path),
            Restriction::Unlisted(key) => _ = self.files.entry(key).or_default().pop(),
            Restriction::NoPreset => _ = self.request.presets.pop(),
        }
        self
    }

    /// No posture means that the run is refused.
    fn settle(&self) -> (Terms, Option<Posture>) {
        let files: String = self
            .files
            .iter()
            .map(|(key, paths)| format!("{key} = {paths:?}\n"))
            .collect();
        let effects: String = self
            .effects
            .iter()
            .map(|(class, decision)| format!("{class} = '{decision}'\n"))
            .collect();
        let text = format!(
            "version = 1\npresets.own.helpers = ['git']\n[files]\n{files}[effects]\n{effects}"
        );
        let policy = Policy::parse(text.as_bytes()).unwrap();
        let terms = Terms::settle(&policy, Some(&self.space), &self.request).unwrap();
        let host = Host {
            platform: Platform {
                kernel: "model".into(),
                landlock_abi: self.abi,
                pinfold: "0".into(),
            },
            user: Identity {
                uid: 1000,
                gid: 1000,
                groups: Vec::new(),
            },
            account_home: Some("/home/u".into()),
            places: BTreeMap::new(),
            own_paths: Vec::new(),
            policy_file: None,
        };
        let posture = project(&policy, &terms, &host, WORKTREE.as_ref(), &Model).ok();
        (terms, posture)
    }
}

/// Everything that a tool could do to the host under a posture.
fn powers(posture: &Posture) -> Vec<String> {
    let (mut powers, rules) = (Vec::new(), Rules::new(posture.clone().into()).unwrap());
    for path in FILES.map(PathBuf::from) {
        let kind = posture.mount_of(&path).map(|mount| &mount.kind);
        let is_hidden = posture
            .guards
            .iter()
            .any(|guard| guard.kind == GuardKind::Hidden && path.starts_with(&guard.path));
        let is_seen = kind.is_none_or(|kind| kind.shows_host()) && !is_hidden;
        let is_hosts = kind != Some(&posture::MountKind::Overlay);
        let changes =
            is_seen && is_hosts && rules.status(&path, Node::File, &Model) == Status::Ordinary;
        let can = [
            ("read", is_seen),
            ("write", changes),
            (
                "remove",
                changes && !posture.denies(EffectClass::FileDelete),
            ),
            (
                "connect",
                is_seen && posture.landlock.sockets.contains(&(&path).into()),
            ),
        ];
        powers.extend(
            can.iter()
                .filter(|(_, can)| *can)
                .map(|(verb, _)| format!("{verb} {}", path.display())),
        );
    }
    let can = [
        ("spawn", posture.seccomp.spawn),
        (
            "spawn anything",
            posture.seccomp.spawn && posture.landlock.executable.is_none(),
        ),
        ("leave the cell", posture.network != Network::Loopback),
        ("leave it unread", posture.network == Network::Host),
        ("read a token", posture.environment.passes("TOKEN")),
    ];
    powers.extend(
        can.iter()
            .filter(|(_, can)| *can)
            .map(|(power, _)| power.to_string()),
    );
    powers
}

proptest! {
    #![proptest_config(Config { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_restriction_never_widens_a_posture(case in case(), restriction in restriction()) {
        let ((terms, before), (stricter, after)) = (case.settle(), case.with(restriction).settle());
        prop_assert!(EffectClass::ALL.iter().all(|class| stricter.decision(*class).0 >= terms.decision(*class).0));
        if let (Some(before), Some(after)) = (before, after) {
            let (had, mut gained) = (powers(&before), powers(&after));
            gained.retain(|power| !had.contains(power));
            prop_assert!(gained.is_empty(), "{gained:?}");
        }
    }

    #[test]
    fn no_preset_opens_a_read_only_worktree_or_lifts_a_named_denial(case in case()) {
        let Some(posture) = case.settle().1 else { return Ok(()) };
        let powers = powers(&posture);
        prop_assert_eq!(powers.contains(&format!("write {WORKTREE}/src/main")), case.space.mode.profile().worktree_writable);
        for (class, power) in [(EffectClass::ProcessSpawn, "spawn"), (EffectClass::SecretAccess, "read /home/u/.ssh/config")] {
            prop_assert!(!(case.effects.contains_key(&class) && powers.iter().any(|it| it == power)));
        }
        prop_assert_eq!(serde_json::from_str::<Posture>(&posture.seal().0).unwrap(), posture);
    }

    #[test]
    fn no_layer_permits_what_another_denies(case in case(), tier in select(Tier::ALL), effects in classes(ClassSet::ALL)) {
        let (terms, Some(posture)) = case.settle() else { return Ok(()) };
        let surface = Surface::new(&terms);
        prop_assert_eq!(surface.denied, posture.decided(Decision::Deny));
        for offered in [None, Some(vec![Tool { name: "theirs".into(), tier, effects, description: None }])] {
            let tools = surface.tools(offered);
            let preamble = surface.preamble(&tools);
            let has = |name: &str| tools.iter().any(|tool| tool.name == name);
            prop_assert!(surface.profile.pinned.iter().chain(&surface.profile.must_deliver).all(|verb| has(verb.name())));
            for tool in &tools {
                let is_verb = tool.name.parse().is_ok_and(Builtin::is_verb);
                prop_assert!(!tool.effects.iter().any(|class| posture.denies(class)));
                prop_assert!(posture.worktree_writable || is_verb || tool.tier == Tier::Read);
            }
            for name in Builtin::ALL.iter().map(|own| own.name()).chain(["theirs"]) {
                prop_assert_eq!(preamble.contains(&format!("\n- {name}")), has(name));
            }
            prop_assert!(!has("decide_approval"));
        }
    }
}
