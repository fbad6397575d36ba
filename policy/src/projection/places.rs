//! Well-known paths and names.

/// Folders that each cell has its own copy of.
pub const SCRATCH: [&str; 4] = ["/tmp", "/var/tmp", "/run", "/dev/shm"];

/// The scratch in which a build may run what it compiled, where the rest is not executable.
pub const BUILD_SCRATCH: &str = "/var/tmp";

/// Credential stores, relative to the home folder.
#[rustfmt::skip]
pub const CREDENTIALS: &[&str] = &[
    // Keys and password stores.
    ".ssh", ".gnupg", ".password-store", ".local/share/keyrings", ".local/share/kwalletd", ".pki",
    ".config/op", ".config/sops", ".vault-token", ".Xauthority",
    // Clouds and clusters.
    ".aws", ".azure", ".config/gcloud", ".config/doctl", ".config/rclone", ".oci", ".kube", ".boto", ".s3cfg",
    ".terraform.d/credentials.tfrc.json", ".pgpass", ".my.cnf",
    // Forges.
    ".netrc", ".git-credentials", ".config/git/credentials", ".config/gh", ".config/glab-cli", ".config/hub",
    ".config/tea", ".config/github-copilot",
    // Package and image registries.
    ".npmrc", ".yarnrc.yml", ".pypirc", ".cargo/credentials", ".cargo/credentials.toml", ".gem/credentials",
    ".m2/settings-security.xml", ".config/composer/auth.json", ".config/pypoetry/auth.toml", ".docker",
    ".config/containers/auth.json", ".cache/huggingface/token", ".cache/huggingface/stored_tokens",
    // Agents.
    ".claude/.credentials.json", ".codex/auth.json", ".gemini/oauth_creds.json",
    // Browser profiles hold cookies and saved logins.
    ".mozilla", ".config/google-chrome", ".config/chromium", ".config/BraveSoftware", ".config/microsoft-edge",
];

/// Variables that move a part of the home folder, with the part that they move.
pub const MOVED_BY: [(&str, &str); 9] = [
    ("XDG_STATE_HOME", ".local/state"),
    ("XDG_CONFIG_HOME", ".config"),
    ("XDG_CACHE_HOME", ".cache"),
    ("CARGO_HOME", ".cargo"),
    ("GNUPGHOME", ".gnupg"),
    ("GH_CONFIG_DIR", ".config/gh"),
    ("DOCKER_CONFIG", ".docker"),
    ("KUBECONFIG", ".kube"),
    ("AWS_SHARED_CREDENTIALS_FILE", ".aws"),
];

/// What a tool that runs as root could otherwise read.
#[rustfmt::skip]
pub const SYSTEM_SECRETS: &[&str] = &[
    "/etc/shadow", "/etc/shadow-", "/etc/gshadow", "/etc/gshadow-", "/etc/security/opasswd", "/etc/ssl/private",
    "/etc/ssh/ssh_host_rsa_key", "/etc/ssh/ssh_host_ecdsa_key", "/etc/ssh/ssh_host_ed25519_key", "/etc/krb5.keytab",
];

/// Pinfold's default state, hidden even from a supervisor that keeps its own elsewhere.
pub const SYSTEM_STATE: &str = "/var/lib/pinfold";
pub const HOME_STATE: &str = ".local/state/pinfold";
/// Holds presets' state folders. A cell sees only its own.
pub const PRESET_STATES: &str = ".local/state/pinfold-presets";

/// Caches in the home folder. Where one is missing, the variable points its tool at scratch.
pub const CACHES: [(&str, Option<&str>); 7] = [
    (".cache", Some("XDG_CACHE_HOME")),
    (".npm", Some("npm_config_cache")),
    (".cargo", Some("CARGO_HOME")),
    ("go/pkg", None),
    (".m2/repository", None),
    (".gradle/caches", None),
    (".local/share/pnpm/store", None),
];

/// Programs and settings that sit among the caches. They stay the host's, and read-only.
pub const AMONG_CACHES: [&str; 3] = [".cargo/bin", ".cargo/config.toml", ".cargo/config"];

/// Install trees at the top of a worktree.
pub const INSTALL_TREES: [&str; 3] = [".venv", "venv", "vendor/bundle"];
/// Install prefixes, which matter where the policy makes a folder above them writable.
pub const HOME_PREFIXES: [&str; 7] = [
    ".local/lib",
    ".local/bin",
    ".npm-global",
    ".nvm",
    ".pyenv",
    ".rustup",
    "go/bin",
];
pub const SYSTEM_PREFIXES: [&str; 3] = ["/usr/local/bin", "/usr/local/lib", "/opt/conda"];

/// Words in the path of a container, VM or service manager's socket or device.
#[rustfmt::skip]
pub const ENCLOSURES: &[&str] = &[
    "docker", "podman", "containerd", "crio", "buildkit", "lxd", "lxc", "incus", "kubelet", "libvirt", "qemu",
    "firecracker", "lima", "multipass", "kvm", "vhost", "vbox", "systemd", "dbus", "snapd", "supervisor",
];

/// Where helpers are looked for. The caller's `PATH` has no say, as it may lead into a worktree.
pub const HELPER_FOLDERS: [&str; 6] = [
    "/usr/local/bin",
    "/usr/bin",
    "/bin",
    "/usr/local/sbin",
    "/usr/sbin",
    "/sbin",
];
pub const HOME_HELPER_FOLDERS: [&str; 2] = [".local/bin", ".cargo/bin"];

/// The kernel needs the right to execute a program's loader too.
#[rustfmt::skip]
pub const LOADERS: [&str; 4] = [
    "/lib64/ld-linux-x86-64.so.2", "/lib/ld-linux-aarch64.so.1", "/lib/ld-musl-x86_64.so.1", "/lib/ld-musl-aarch64.so.1",
];

/// The system's bundle of certificate authorities, on the main distributions.
pub const CA_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

/// Whether making `path` writable would hand over a part of the system.
pub fn is_system_folder(path: &std::path::Path) -> bool {
    #[rustfmt::skip]
    const EXACTLY: &[&str] = &[
        "/", "/home", "/root", "/opt", "/srv", "/mnt", "/media", "/var", "/var/lib", "/var/log", "/var/cache",
    ];
    #[rustfmt::skip]
    const BENEATH: &[&str] = &[
        "/etc", "/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/boot", "/sys", "/var/spool", "/var/lib/dpkg",
        "/run/systemd",
    ];
    const SOURCES: [&str; 2] = ["/usr/src", "/usr/local/src"];
    let is_project = SOURCES.iter().any(|folder| {
        path.parent()
            .is_some_and(|parent| parent.starts_with(folder))
    });
    EXACTLY
        .iter()
        .any(|folder| path == std::path::Path::new(folder))
        || (BENEATH.iter().any(|folder| path.starts_with(folder)) && !is_project)
}
