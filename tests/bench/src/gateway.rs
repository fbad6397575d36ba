//! curl against a loopback HTTPS server, directly and through the gateway.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;

use anyhow::Result;
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::{ServerConfig, ServerConnection, StreamOwned};

use crate::measure::{self, Timing, at_least, at_most, heading, interleave, output, process};
use crate::rig::Rig;

const GIB: usize = 1 << 30;

fn answer(stream: TcpStream, config: Arc<ServerConfig>) -> Result<()> {
    stream.set_nodelay(true)?;
    let mut stream = BufReader::new(StreamOwned::new(ServerConnection::new(config)?, stream));
    loop {
        let head = (&mut stream)
            .lines()
            .map_while(Result::ok)
            .take_while(|line| !line.is_empty());
        let Some(first) = head.collect::<Vec<_>>().into_iter().next() else {
            return Ok(());
        };
        let length = if first.contains("/large") { GIB } else { 0 };
        stream
            .get_mut()
            .write_all(format!("HTTP/1.1 200 OK\r\nContent-Length: {length}\r\n\r\n").as_bytes())?;
        (0..length >> 16).try_for_each(|_| stream.get_mut().write_all(&[0; 1 << 16]))?;
        stream.get_mut().flush()?;
    }
}

#[allow(deprecated, reason = "it has the same TLS provider as the gateway")]
pub fn traffic(rig: &Rig) -> Result<()> {
    let identity = rcgen::generate_simple_self_signed(["site.test".into()])?;
    let key = PrivatePkcs8KeyDer::from(identity.signing_key.serialize_der());
    let config = Arc::new(
        ServerConfig::builder()
            .with_no_client_auth()
            .with_single_cert(vec![identity.cert.der().clone()], key.into())?,
    );
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let (address, authority) = (listener.local_addr()?, rig.path("authority.pem"));
    std::thread::spawn(move || {
        for stream in listener.incoming().map_while(Result::ok) {
            let config = config.clone();
            std::thread::spawn(move || answer(stream, config));
        }
    });
    std::fs::write(&authority, identity.cert.pem())?;
    let policy = format!(
        "version = 1\n[network]\nca_files = [{authority:?}]\nresolve = {{ 'site.test' = '{address}' }}"
    );
    std::fs::write(rig.path("policy.toml"), policy)?;
    output(&mut rig.pinfold(&["policy", "reload"]))?;

    let both = |path: &str| {
        let curl = [
            "curl",
            "-fsS",
            "-o/dev/null",
            "-w%{time_total} ",
            &format!("https://site.test/{path}"),
        ];
        let mut direct = rig.command(&curl);
        direct
            .args(["--connect-to", &format!("::{address}"), "--cacert"])
            .arg(&authority);
        [
            direct,
            rig.pinfold(&[&["run", "--space=plan", "--"][..], &curl].concat()),
        ]
    };
    let mut samples = [Vec::new(), Vec::new()];
    for _ in 0..5 {
        for (samples, mut command) in samples.iter_mut().zip(both("[1-1000]")) {
            samples.extend(
                output(&mut command)?
                    .split(' ')
                    .filter_map(|word| Some(word.parse::<f64>().ok()? * 1e3)),
            );
        }
    }
    let [direct, through] = samples.map(|samples| Timing::of(samples).median);
    heading(&["Gateway, HTTPS", "measured", "target"]);
    println!(
        "| added to a request on an open connection | {} |",
        at_most(through - direct, " ms", 0.2)
    );
    let before = measure::memory(rig.daemon.id(), "status", &["VmRSS"])?;
    let timings = interleave(5, both("large").map(process).into())?;
    let (rate, ratio) = (
        GIB as f64 / timings[1].median / 1e3,
        timings[0].median / timings[1].median,
    );
    println!(
        "| 1 GiB download at {rate:.0} MB/s, of the direct rate | {} |",
        at_least(ratio, "x", 0.5)
    );
    let extra = measure::memory(rig.daemon.id(), "status", &["VmHWM"])? - before;
    println!("| extra memory for it | {} |", at_most(extra, " MB", 20.0));
    Ok(())
}
