//! What a cell changes in a tool's environment.

use std::collections::BTreeMap;

use super::mounts::Layout;
use super::{Site, places};
use crate::posture::{
    AGENT_SOCKET, CELL_FILES, CellFile, Environment, GATEWAY_ADDRESS, GATEWAY_PORT, Mount,
    MountKind, Network, mount_of,
};
use crate::{EffectClass, OsText};

/// What is left with `secretAccess` denied.
#[rustfmt::skip]
const HARMLESS: &[&str] = &[
    "PATH", "HOME", "USER", "LOGNAME", "SHELL", "PWD", "TZ", "LANG", "LANGUAGE", "LC_", "TERM", "COLORTERM", "COLUMNS",
    "LINES", "NO_COLOR", "CI", "EDITOR", "VISUAL", "PAGER", "XDG_CONFIG_HOME", "XDG_CACHE_HOME", "XDG_DATA_HOME",
    "CARGO_HOME", "CARGO_TARGET_DIR", "RUSTUP_HOME", "RUSTUP_TOOLCHAIN", "RUST_BACKTRACE", "VIRTUAL_ENV", "PYENV_ROOT",
    "PYTHONPATH", "PYTHONUNBUFFERED", "PYTHONDONTWRITEBYTECODE", "GOPATH", "GOROOT", "JAVA_HOME", "NVM_DIR", "CC", "CXX",
    "GIT_AUTHOR_NAME", "GIT_AUTHOR_EMAIL", "GIT_COMMITTER_NAME", "GIT_COMMITTER_EMAIL",
    "SSL_CERT_FILE", "SSL_CERT_DIR", "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE",
];

#[rustfmt::skip]
const AUTHORITY_VARIABLES: &[&str] = &[
    "SSL_CERT_FILE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "REQUESTS_CA_BUNDLE", "PIP_CERT", "NODE_EXTRA_CA_CERTS",
    "npm_config_cafile", "CARGO_HTTP_CAINFO", "AWS_CA_BUNDLE", "DENO_CERT", "CONDA_SSL_VERIFY",
];

const PROXY_VARIABLES: [&str; 4] = ["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"];

/// Settings that would send a client past the gateway's address, to a proxy it cannot reach.
#[rustfmt::skip]
const OTHER_PROXIES: [&str; 7] = [
    "all_proxy", "ALL_PROXY", "npm_config_proxy", "npm_config_https_proxy", "PIP_PROXY", "CARGO_HTTP_PROXY", "NPM_CONFIG_CAFILE",
];

pub(super) fn of(
    site: &Site,
    layout: &Layout,
    network: &Network,
    spawn_limited: bool,
) -> Environment {
    let mut set = BTreeMap::<String, OsText>::new();
    let mut put = |names: &[&str], value: &str| {
        set.extend(names.iter().map(|name| (name.to_string(), value.into())))
    };
    // These name host folders and sockets that the cell does not have.
    let mut unset = vec![
        "TMP",
        "TEMP",
        "XDG_RUNTIME_DIR",
        "PINFOLD_SOCKET",
        "PINFOLD_STATE_DIR",
    ];
    // Test runners compile a program there, and run it.
    let is_executable = |mount: &&Mount| mount.kind == MountKind::Scratch { executable: true };
    let folder = ["/tmp", places::BUILD_SCRATCH].into_iter().find(|it| {
        mount_of(&layout.mounts, it.as_ref())
            .filter(is_executable)
            .is_some()
    });
    put(&["TMPDIR"], folder.unwrap_or("/tmp"));
    if site.terms.in_space {
        put(&["PINFOLD_SOCKET"], AGENT_SOCKET);
    }
    if !site.writable {
        put(&["GIT_OPTIONAL_LOCKS"], "0");
        // To compare a file, as for `git status`, Git LFS first stores a copy of it.
        if site
            .repository
            .as_ref()
            .is_some_and(|it| site.resolve(it.common_dir.join("lfs")).exists())
        {
            put(&["GIT_CONFIG_PARAMETERS"], "'lfs.storage=/var/tmp/git-lfs'");
        }
    }
    if spawn_limited {
        // git starts no pager when it is named "cat".
        put(&["GIT_PAGER", "PAGER"], "cat");
    }
    for variable in &layout.missing_caches {
        put(
            &[variable],
            &format!("/var/tmp/{}", variable.to_lowercase()),
        );
    }
    if let Network::Gateway(_) = network {
        put(
            AUTHORITY_VARIABLES,
            &format!("{CELL_FILES}/{}", CellFile::Authority),
        );
        put(
            &PROXY_VARIABLES,
            &format!("http://{GATEWAY_ADDRESS}:{GATEWAY_PORT}"),
        );
        put(&["no_proxy", "NO_PROXY"], "localhost,127.0.0.1,::1,0.0.0.0");
        unset.extend(OTHER_PROXIES);
    }
    set.extend(
        layout
            .states
            .iter()
            .map(|state| (state.variable.clone(), (&state.folder.path).into())),
    );
    let keep = site
        .terms
        .denies(EffectClass::SecretAccess)
        .then(|| HARMLESS.iter().map(|name| name.to_string()).collect());
    Environment {
        keep,
        unset: unset.into_iter().map(String::from).collect(),
        set,
    }
}
