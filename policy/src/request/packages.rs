//! Package files, and the calls that publish them.

use super::head::{Head, Methods as M};
use super::path::Segments;
use super::rule::{Table, rule};
use super::verdict::{Effect, INSTALL, VENDOR};

/// Some file servers answer a POST as they do a GET.
const FETCH: M = M::GET.or(M::POST);

const NPM: Effect = Effect::known(INSTALL, "download npm package");
const PYTHON: Effect = Effect::known(INSTALL, "download Python package");
const CRATE: Effect = Effect::known(INSTALL, "download Cargo crate");
const MAVEN: Effect = Effect::known(INSTALL, "download Maven artifact");
const CONDA: Effect = Effect::known(INSTALL, "download conda package");
const ARCHIVES: &str = "**/*.tar.gz|*.tgz|*.zip|*.tar.bz2|*.tar.xz|*.tar";

pub(super) const DOWNLOADS: Table = Table {
    roots: &[],
    rules: &[
        // These two steps of an upload end with the file's name.
        rule(
            M::POST,
            "**/stage|commit/*/*/*/*/*.conda|*.tar.bz2",
            PUBLISH_CONDA,
        ),
        rule(FETCH, "**/-/*.tgz", NPM),
        rule(FETCH, "**/-/@*|#/*.tgz", NPM),
        rule(FETCH, "download/@*/*/#/*", NPM),
        rule(FETCH, "**/*.whl|*.egg", PYTHON),
        rule(FETCH, "**/*.crate", CRATE),
        rule(FETCH, "**/crates/*/#/download", CRATE),
        rule(FETCH, "**/#/download", CRATE).when(|head, _| head.is_sent_by(&["cargo"])),
        rule(
            FETCH,
            "**/@v/*.zip",
            Effect::known(INSTALL, "download Go module"),
        ),
        rule(FETCH, "**/*.jar|*.war|*.ear|*.aar|*.klib", MAVEN).when(is_in_maven_layout),
        rule(
            FETCH,
            "**/*.gem",
            Effect::known(INSTALL, "download Ruby gem"),
        ),
        rule(
            FETCH,
            "**/*.deb|*.udeb|*.ddeb",
            Effect::known(INSTALL, "download Debian package"),
        ),
        rule(FETCH, "**/*.conda", CONDA),
        rule(FETCH, "**/*.tar.bz2", CONDA).when(is_in_conda_subdir),
        rule(FETCH, ARCHIVES, PYTHON).when(is_source_distribution),
        rule(
            FETCH,
            ARCHIVES,
            Effect::known(INSTALL, "download package archive"),
        )
        .when(|head, _| head.is_sent_by(INSTALLERS)),
    ],
};

/// How installers open their `User-Agent`. An archive that one of them fetches is a package.
const INSTALLERS: &[&str] = &[
    "pip/",
    "uv/",
    "poetry/",
    "pdm/",
    "npm/",
    "pnpm/",
    "yarn/",
    "bun/",
    "conda/",
    "apache-maven/",
];

const PUBLISH_NPM: Effect = Effect::known(VENDOR, "publish or change npm package");
const PUBLISH_PYTHON: Effect = Effect::known(VENDOR, "publish Python package");
const PUBLISH_MAVEN: Effect = Effect::known(VENDOR, "publish Maven artifact");
const PUBLISH_CONDA: Effect = Effect::known(VENDOR, "publish conda package");
const PUBLISH: Effect = Effect::known(VENDOR, "publish or change package");
const AUDIT: Effect = Effect::read("npm audit");

pub(super) const REGISTRY_CALLS: Table = Table {
    roots: &[],
    rules: &[
        rule(M::POST, "**/-/npm/v1/security/advisories/bulk", AUDIT).when(is_sent_as_audit),
        rule(M::POST, "**/-/npm/v1/security/audits/quick", AUDIT).when(is_sent_as_audit),
        rule(M::POST, "**/-/npm/v1/security/audits", AUDIT).when(is_sent_as_audit),
        rule(M::UNSAFE, "**/-/package/**", PUBLISH_NPM),
        rule(M::STORE, "**/-rev/*", PUBLISH_NPM),
        rule(M::PUT, "**/@*", PUBLISH_NPM).when(is_not_a_commit),
        rule(M::PUT, "**/*", PUBLISH_NPM).when(|head, _| head.values("npm-command").count() > 0),
        rule(M::POST, "**/legacy|pypi", PUBLISH_PYTHON),
        rule(M::POST, "**/", PUBLISH_PYTHON).when(|head, _| head.is_sent_by(&["twine/"])),
        rule(
            M::UNSAFE,
            "**/api/v1/crates/**",
            Effect::known(VENDOR, "publish or change crate"),
        ),
        rule(
            M::UNSAFE,
            "**/api/v1/gems/**",
            Effect::known(VENDOR, "publish or change Ruby gem"),
        ),
        rule(
            M::STORE,
            "**/*.jar|*.war|*.ear|*.aar|*.pom|maven-metadata.xml",
            PUBLISH_MAVEN,
        )
        .when(is_not_a_commit),
        rule(M::POST, "**/api/v1/publisher/**", PUBLISH_MAVEN),
        rule(M::STORE, "**/*.conda", PUBLISH_CONDA).when(is_not_a_commit),
        rule(M::STORE, "**/*.whl|*.crate|*.gem|*.deb|*.changes", PUBLISH).when(is_not_a_commit),
        rule(M::STORE, "**/@v/*", PUBLISH),
        rule(M::STORE, "**/api/packages/**", PUBLISH),
        rule(M::STORE, "**/api/v4/projects/*/packages/**", PUBLISH),
    ],
};

fn is_sent_as_audit(head: &Head, _: &Segments) -> bool {
    head.has_media_type("application/json") && head.has_no_query()
}

/// A forge's API stores files of any name in a repository, which is a push and publishes nothing.
fn is_not_a_commit(_: &Head, path: &Segments) -> bool {
    !path.iter().any(|segment| segment == "contents")
        && !path.windows(2).any(|pair| pair == ["repository", "files"])
}

/// `<artifact>/<version>/<artifact>-<version>...`, where a snapshot's file has a time instead.
fn is_in_maven_layout(_: &Head, path: &Segments) -> bool {
    let [.., artifact, version, file] = path else {
        return false;
    };
    let rest = file
        .strip_prefix(&**artifact)
        .and_then(|rest| rest.strip_prefix('-'));
    rest.is_some_and(|rest| rest.starts_with(version.trim_end_matches("snapshot")))
}

/// `<platform>/<name>-<version>-<build>.tar.bz2`
fn is_in_conda_subdir(_: &Head, path: &Segments) -> bool {
    const SYSTEMS: &[&str] = &[
        "linux-",
        "osx-",
        "win-",
        "freebsd-",
        "emscripten-",
        "wasi-",
        "zos-",
    ];
    let [.., subdir, file] = path else {
        return false;
    };
    let is_platform = SYSTEMS.iter().any(|system| subdir.starts_with(system));
    (subdir == "noarch" || is_platform) && file.matches('-').count() >= 2
}

/// `<name>-<version>` below a folder that Python indexes use, and not one that forges use.
fn is_source_distribution(_: &Head, path: &Segments) -> bool {
    let Some((file, folders)) = path.split_last() else {
        return false;
    };
    let below = |names: &[&str]| folders.iter().any(|folder| names.contains(&&**folder));
    file.split('-')
        .skip(1)
        .any(|part| part.starts_with(|it: char| it.is_ascii_digit()))
        && below(&["packages", "simple", "pypi", "+f", "+e"])
        && !below(&["archive", "releases", "raw", "generic"])
}
