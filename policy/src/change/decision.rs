//! What happens to an action on a path.

use super::{Kind, Status};
use crate::{EffectClass, Rule};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    /// Makes a file or a symbolic link under a name that must be free.
    Create,
    /// Changes content or metadata in place, making the file if need be.
    Write,
    /// Puts a whole file at the name, by a rename or a hard link.
    Replace,
    Remove,
    /// Makes a FIFO or a socket.
    CreateSpecial,
    /// Gives the file a second name.
    Alias,
    /// Makes a folder, or changes its metadata.
    WriteFolder,
    RemoveFolder,
}

/// What the broker knows of the call and the file.
#[derive(Debug, Clone, Copy, Default)]
pub struct Facts {
    /// The caller is git, checking files out. A tool can pose as git, so this never gains it a change to the host's file.
    pub is_checkout: bool,
    /// The host has a file at the path, and no tool's copy stands in for it.
    pub is_hosts: bool,
    /// `fileDelete` is denied, and the file is not the tools' to remove.
    pub must_stay: bool,
    /// `workspaceMutation` is denied.
    pub has_fixed_workspace: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Decision {
    Make,
    /// The tool's version goes to a copy.
    Hold(Kind),
    /// The removal answers success, and waits for a new file. If none follows it lands, or with a
    /// rule, the file stays and is reported under that.
    Defer(Option<Rule>),
    Refuse(Rule),
}

pub fn decide(status: Status, action: Action, facts: Facts) -> Decision {
    use Action::*;
    use Decision::*;
    let (protected, deletion) = (Rule::ProtectedPath, Rule::Class(EffectClass::FileDelete));
    match (status, action) {
        (Status::Denied(rule), _) => Refuse(rule),
        (Status::Kept, Remove | RemoveFolder) => Refuse(protected),
        (Status::Protected, Remove) if facts.is_checkout => Defer(Some(protected)),
        (Status::Protected, Create) if facts.is_checkout => Hold(Kind::Settings),
        (Status::Protected, WriteFolder | RemoveFolder)
            if facts.is_checkout && !facts.must_stay =>
        {
            Make
        }
        (Status::Protected, _) => Refuse(protected),
        // The host's git is about to rename its lock over the file.
        (Status::Held(Kind::Lock), Write | Replace | Remove) if facts.is_hosts => Refuse(protected),
        // Only a whole new config can be checked for remotes before it is in place.
        (Status::Held(Kind::Config), Create | Write | Remove) if facts.has_fixed_workspace => {
            Refuse(EffectClass::WorkspaceMutation.into())
        }
        (_, Remove) if facts.must_stay && facts.is_checkout => Defer(Some(deletion)),
        (_, Remove | RemoveFolder) if facts.must_stay => Refuse(deletion),
        (Status::Held(Kind::Settings), Remove) if facts.is_checkout => Defer(None),
        (Status::Held(_), CreateSpecial | Alias) => Refuse(protected),
        (Status::Held(kind), Create | Write | Replace) => Hold(kind),
        (Status::Held(_) | Status::Kept | Status::Ordinary, _) => Make,
    }
}

#[cfg(test)]
mod tests {
    use super::Action::*;
    use super::Decision::*;
    use super::*;

    const ACTIONS: [Action; 8] = [
        Create,
        Write,
        Replace,
        Remove,
        CreateSpecial,
        Alias,
        WriteFolder,
        RemoveFolder,
    ];

    fn facts(bits: u8) -> Facts {
        let has = |bit: u8| bits & bit != 0;
        Facts {
            is_checkout: has(1),
            is_hosts: has(2),
            must_stay: has(4),
            has_fixed_workspace: has(8),
        }
    }

    #[test]
    fn the_table_of_decisions() {
        let (none, git, hosts, stays, fixed) = (0, 1, 2, 4, 8);
        let (settings, protected) = (Status::Held(Kind::Settings), Rule::ProtectedPath);
        let (deletion, mutation) = (
            EffectClass::FileDelete.into(),
            EffectClass::WorkspaceMutation.into(),
        );
        for (status, action, bits, expected) in [
            (Status::Ordinary, Write, none, Make),
            (Status::Ordinary, Remove, git, Make),
            (Status::Ordinary, Remove, stays, Refuse(deletion)),
            (Status::Ordinary, Remove, stays | git, Defer(Some(deletion))),
            (Status::Ordinary, Write, stays, Make),
            (settings, Write, hosts, Hold(Kind::Settings)),
            (settings, Replace, none, Hold(Kind::Settings)),
            (settings, WriteFolder, none, Make),
            (settings, Remove, none, Make),
            (settings, Remove, git, Defer(None)),
            (settings, Remove, git | stays, Defer(Some(deletion))),
            (settings, Alias, none, Refuse(protected)),
            (Status::Held(Kind::Lock), Create, none, Hold(Kind::Lock)),
            (Status::Held(Kind::Lock), Remove, hosts, Refuse(protected)),
            (
                Status::Held(Kind::Config),
                Replace,
                fixed,
                Hold(Kind::Config),
            ),
            (Status::Held(Kind::Config), Write, fixed, Refuse(mutation)),
            (Status::Protected, Create, none, Refuse(protected)),
            (Status::Protected, Create, git, Hold(Kind::Settings)),
            (Status::Protected, Write, git, Refuse(protected)),
            (Status::Protected, Remove, git, Defer(Some(protected))),
            (Status::Kept, Replace, none, Make),
            (Status::Kept, Remove, git, Refuse(protected)),
        ] {
            assert_eq!(
                decide(status, action, facts(bits)),
                expected,
                "{status:?} {action:?} {bits}"
            );
        }
    }

    #[test]
    fn nothing_puts_a_tools_content_at_a_protected_path_or_removes_what_must_stay() {
        for (action, facts) in ACTIONS
            .into_iter()
            .flat_map(|action| (0..16).map(move |bits| (action, facts(bits))))
        {
            assert_eq!(
                decide(Status::Denied(Rule::Limit), action, facts),
                Refuse(Rule::Limit)
            );
            for status in [
                Status::Protected,
                Status::Held(Kind::Settings),
                Status::Held(Kind::Config),
            ] {
                let is_made = decide(status, action, facts) == Make;
                assert!(!is_made || matches!(action, Remove | WriteFolder | RemoveFolder));
            }
            for status in [
                Status::Ordinary,
                Status::Protected,
                Status::Held(Kind::Settings),
            ] {
                let is_gone = matches!(decide(status, action, facts), Make | Defer(None));
                assert!(!(is_gone && facts.must_stay && matches!(action, Remove | RemoveFolder)));
            }
        }
    }
}
