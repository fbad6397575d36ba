//! The names in a worktree that mean something to the host. All are in lower case, and match in
//! any, as some file systems ignore it.

use std::sync::LazyLock;

/// Settings and hooks that the host's programs run. `*` stands for any text.
#[rustfmt::skip]
const BUILT_IN: &[&str] = &[
    // Agents.
    ".mcp.json", ".agents", ".claude", ".codex", ".cursor", ".gemini", ".opencode", "opencode.json", "opencode.jsonc",
    ".aider.conf.yml", ".amazonq", ".amp", ".augment", ".cline", ".clinerules", ".continue", ".crush.json", "crush.json",
    ".factory", ".goose", ".junie", ".kilocode", ".kiro", ".qwen", ".roo", ".trae", ".windsurf",
    // Editors.
    ".vscode", "*.code-workspace", ".idea", ".fleet", ".zed", ".helix", "*.sublime-project", ".devcontainer",
    ".devcontainer.json", ".exrc", ".nvimrc", ".nvim.lua", ".lazy.lua", ".dir-locals.el", ".dir-locals-2.el",
    // Shells, on entering a folder.
    ".envrc", ".envrc.*", ".direnv", ".mise", "mise.toml", ".mise.toml", "mise.*.toml", ".mise.*.toml", ".rtx.toml",
    // Hook managers.
    ".husky", ".huskyrc", ".huskyrc.*", ".githooks", ".git-hooks", ".pre-commit-config.yaml", ".pre-commit-config.yml",
    "prek.toml", ".lefthook", ".lefthook-local", "lefthook.y*ml", "lefthook.toml", "lefthook.json*", ".lefthook.*",
    "lefthook-local.*", ".lefthook-local.*", ".overcommit.yml", ".simple-git-hooks.*", ".lintstagedrc", ".lintstagedrc.*",
    "lint-staged.config.*", "hk.pkl",
];

/// The same, for names that count only in a certain folder.
#[rustfmt::skip]
const BUILT_IN_BENEATH: &[(&str, &str)] = &[
    (".github", "hooks"), (".github", "copilot"), (".github", "mcp.json"),
    (".config", "mise"), (".config", "mise.toml"), (".config", "mise.*.toml"), (".config", "lefthook*"),
    ("mise", "config.toml"), ("mise", "config.*.toml"),
];

/// The built-in folders whose files people link to others, so that a posture follows those links.
#[rustfmt::skip]
pub const FOLDERS: &[&str] = &[
    ".agents", ".claude", ".codex", ".cursor", ".gemini", ".opencode", ".vscode", ".idea", ".zed", ".devcontainer", ".husky",
    ".githooks",
];

/// Folders of installed packages, at any depth.
const INSTALL_TREES: [&str; 3] = ["node_modules", "site-packages", "dist-packages"];
/// These hold other people's packages too, but also files that a project keeps itself.
const VENDORED: [&str; 3] = ["vendor", "bower_components", ".pnpm-store"];
/// What builds keep at the top of `node_modules`.
const BUILD_CACHES: [&str; 7] = [
    ".cache",
    ".tmp",
    ".vite",
    ".vite-temp",
    ".vitest",
    ".astro",
    ".nitro",
];

pub fn is(name: &[u8], known: &str) -> bool {
    name.eq_ignore_ascii_case(known.as_bytes())
}

pub fn is_any(name: &[u8], known: &[&str]) -> bool {
    known.iter().any(|known| is(name, known))
}

/// The name without this ending, if it has it.
pub fn without<'a>(name: &'a [u8], end: &str) -> Option<&'a [u8]> {
    let (start, found) = name.split_at_checked(name.len().checked_sub(end.len())?)?;
    is(found, end).then_some(start)
}

/// Every change asks this of each part of its path, so only patterns that can begin so are tried.
fn is_built_in(name: &[u8]) -> bool {
    static BY_START: LazyLock<[Vec<&str>; 256]> = LazyLock::new(|| {
        std::array::from_fn(|start| {
            let can_begin = |it: &&str| [start as u8, b'*'].contains(&it.as_bytes()[0]);
            BUILT_IN.iter().copied().filter(can_begin).collect()
        })
    });
    let start = name.first().map_or(0, u8::to_ascii_lowercase);
    BY_START[usize::from(start)]
        .iter()
        .any(|pattern| fits(name, pattern))
}

fn fits(name: &[u8], pattern: &str) -> bool {
    match pattern.split_once('*') {
        None => is(name, pattern),
        Some((start, end)) => without(name, end)
            .and_then(|it| it.get(..start.len()))
            .is_some_and(|it| is(it, start)),
    }
}

pub fn holds_packages(name: &[u8]) -> bool {
    is_any(name, &INSTALL_TREES) || is_any(name, &VENDORED)
}

/// Whether built-in names count only because a folder has this name.
pub fn is_on_the_way(name: &[u8]) -> bool {
    BUILT_IN_BENEATH.iter().any(|(folder, _)| is(name, folder))
}

/// Where the outermost built-in name is among the parts of a path in the worktree.
pub fn built_in(parts: &[&[u8]]) -> Option<usize> {
    let mut index = 0;
    while let Some(name) = parts.get(index).filter(|name| !holds_packages(name)) {
        let next = parts.get(index + 1).copied().unwrap_or_default();
        // Claude Code keeps whole checkouts there.
        if is(name, ".claude") && is(next, "worktrees") && parts.len() > index + 3 {
            index += 3;
            continue;
        }
        let is_beneath = |(folder, inner): &(&str, &str)| is(name, folder) && fits(next, inner);
        if is_built_in(name) || BUILT_IN_BENEATH.iter().any(is_beneath) {
            return Some(index);
        }
        index += 1;
    }
    None
}

/// Whether a path lies among installed packages, rather than in a cache that a build keeps beside them.
pub fn is_installed(parts: &[&[u8]]) -> bool {
    let is_tree = |(index, name): (usize, &&[u8])| {
        is_any(name, &INSTALL_TREES)
            && !parts
                .get(index + 1)
                .is_some_and(|next| is_any(next, &BUILD_CACHES))
    };
    parts.iter().enumerate().any(is_tree)
}
