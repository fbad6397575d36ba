use super::*;

#[test]
fn package_files_are_installs() {
    expect(
        INSTALL,
        "GET /left-pad/-/left-pad-1.3.0.tgz
             GET /mirror/@scope%2fname/-/@scope/name-1.0.0.tgz
             GET /api/packages/o/npm/name/-/1.0.0/name-1.0.0.tgz
             GET /files/a-1.0-py3-none-any.WHL?x=1
             GET /packages/ab/cd/ef/a-1.0.tar.gz
             GET /simple/a/a-1.0.zip
             GET /api/v1/crates/a/1.0.0/download
             GET /crates/a/a-1.0.0.crate
             GET /forge.test/o/r/%40v/v1.0.0.zip
             GET /maven2/org/a/1.0/a-1.0-tests.jar
             GET /org/a/1.0-SNAPSHOT/a-1.0-20240101.120000-1.jar
             GET /gems/a-1.0.gem
             GET /debian/pool/main/a/a/a_1.0_amd64.deb
             GET /channel/noarch/a-1.0-0.conda
             GET /channel/linux-64/a-1.0-0.tar.bz2",
    );
    assert_eq!(
        send("GET /a.tar.gz", &[("user-agent", "pip/25.0")], "").classes,
        INSTALL
    );
    expect(INSTALL.union(VENDOR), "POST /gems/a-1.0.gem");
}

#[test]
fn metadata_and_ordinary_archives_are_reads() {
    expect(
        READ,
        "GET /@scope%2fname
             GET /simple/a/
             GET /files/a-1.0-py3-none-any.whl.metadata
             HEAD /files/a-1.0-py3-none-any.whl
             GET /forge.test/o/r/@v/v1.0.0.info
             GET /forge.test/o/r/@v/v1.0.0.mod
             GET /maven2/org/a/1.0/a-1.0.pom
             GET /maven2/org/a/1.0/a-1.0.jar.sha1
             GET /debian/dists/stable/main/binary-amd64/Packages.xz
             GET /channel/linux-64/repodata.json.zst
             GET /o/packages/archive/refs/tags/a-1.0.tar.gz
             GET /o/r/-/archive/main/r-main.tar.gz
             GET /o/r/releases/download/v1.0/r-1.0.tgz
             GET /o/r/releases/download/v1.0/r-1.0.jar
             GET /pub/a/1.0/a-1.0.tar.bz2",
    );
}

#[test]
fn publishing_is_a_known_write() {
    for line in [
        "PUT /@scope%2fname",
        "DELETE /name/-/name-1.0.0.tgz/-rev/3",
        "PUT /-/package/name/dist-tags/latest",
        "POST /legacy/",
        "PUT /api/v1/crates/new",
        "POST /api/v1/gems",
        "PUT /maven2/org/a/1.0/a-1.0.jar",
        "PUT /api/packages/o/go/upload",
        "PUT /api/packages/o/debian/pool/stable/main/upload",
        "POST /stage/o/a/1.0/noarch/a-1.0-0.conda",
    ] {
        let verdict = send(line, &[JSON], "");
        assert_eq!(
            (verdict.classes, verdict.shape),
            (VENDOR, Shape::Known),
            "{line}"
        );
    }
    assert_eq!(
        send("PUT /name", &[("npm-command", "publish")], "").shape,
        Shape::Known
    );
}
