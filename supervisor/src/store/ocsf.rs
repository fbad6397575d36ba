//! Events in OCSF 1.8. Each keeps its own JSON line whole, under `unmapped`.

use std::borrow::Cow;
use std::fmt::{self, Display, Write};

use anyhow::Result;
use pinfold_protocol::api::EventKind;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::event::Row;

const BASE: u32 = 0;
const FILE: u32 = 1001;
const PROCESS: u32 = 1007;
const ENTITY: u32 = 3004;
const NETWORK: u32 = 4001;
const HTTP: u32 = 4002;
const OTHER: u32 = 99;

/// The members of any kind's detail that have a place in OCSF.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Detail<'a> {
    #[serde(borrow)]
    argv: Vec<&'a RawValue>,
    #[serde(borrow)]
    operation: Cow<'a, str>,
    #[serde(borrow)]
    target: Cow<'a, str>,
    #[serde(borrow)]
    decision: Cow<'a, str>,
    #[serde(borrow)]
    method: Cow<'a, str>,
    #[serde(borrow)]
    host: Cow<'a, str>,
    #[serde(borrow)]
    action: Cow<'a, str>,
    path: Option<&'a RawValue>,
    port: u16,
    pid: Option<u32>,
    actor: Option<i64>,
    exit_code: Option<i32>,
    approval: Option<i64>,
}

/// Text, as a JSON string.
struct Quoted<'a>(&'a str);

impl Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&serde_json::to_string(self.0).map_err(|_| fmt::Error)?)
    }
}

pub struct Origin<'a> {
    trail: &'a str,
    /// The members that every event has alike.
    device: String,
    metadata: String,
}

impl<'a> Origin<'a> {
    pub fn new(trail: &'a str) -> Self {
        let host = rustix::system::uname()
            .nodename()
            .to_string_lossy()
            .into_owned();
        let product = format!(
            r#"{{"name":"Pinfold","vendor_name":"Pinfold","version":"{}"}}"#,
            env!("CARGO_PKG_VERSION")
        );
        Self {
            trail,
            device: format!(r#""device":{{"type_id":0,"name":{}}}"#, Quoted(&host)),
            metadata: format!(
                r#""version":"1.8.0","profiles":["host","security_control"],"product":{product}"#
            ),
        }
    }

    pub(super) fn render(&self, row: &Row) -> Result<String> {
        let (kind, detail): (EventKind, Detail) =
            (row.kind.parse()?, serde_json::from_str(row.detail)?);
        let mut out = String::with_capacity(2 * row.detail.len() + 900);
        out.push('{');
        let (class, activity) = self.write_particulars(kind, row, &detail, &mut out)?;
        let is_denied =
            matches!(kind, EventKind::Denial | EventKind::RunRefused) || detail.decision == "deny";
        let (outcome, severity) = if is_denied { (2, 3) } else { (1, 1) };
        let Self {
            trail,
            device,
            metadata,
        } = self;
        let (category, type_uid) = (class / 1000, class * 100 + activity);
        write!(
            out,
            r#""class_uid":{class},"category_uid":{category},"activity_id":{activity},"type_uid":{type_uid},"time":{},"#,
            row.time
        )?;
        write!(
            out,
            r#""severity_id":{severity},"action_id":{outcome},"disposition_id":{outcome},{device},"#
        )?;
        write!(
            out,
            r#""actor":{{"user":{{"uid":"{}"}}}},"metadata":{{{metadata},"uid":"{trail}-{1}","sequence":{1}"#,
            detail.actor.unwrap_or(row.uid),
            row.seq
        )?;
        if let Some(run) = row.run {
            write!(out, r#","correlation_uid":"{trail}-{run}""#)?;
        }
        write!(out, r#"}},"unmapped":{}}}"#, row.line(trail))?;
        Ok(out)
    }

    /// Writes the members that are particular to the event's class. Returns the class and activity.
    fn write_particulars(
        &self,
        kind: EventKind,
        row: &Row,
        detail: &Detail,
        out: &mut String,
    ) -> Result<(u32, u32), fmt::Error> {
        use EventKind::*;
        let file_activity = match &*detail.operation {
            "create" | "mkdir" | "mknod" | "symlink" | "link" | "bind" => Some(1),
            "write" | "truncate" | "hold" => Some(3),
            "remove" => Some(4),
            "rename" => Some(5),
            "chmod" | "chown" | "touch" | "xattr" => Some(6),
            _ => None,
        };
        let is_url = detail
            .target
            .split_once(' ')
            .is_some_and(|(method, _)| method.bytes().all(|byte| byte.is_ascii_uppercase()));
        Ok(match (kind, file_activity) {
            (Denial, Some(activity)) => {
                let name = detail.target.rsplit('/').next().unwrap_or_default();
                write!(
                    out,
                    r#""file":{{"type_id":0,"name":{},"path":{}}},"#,
                    Quoted(name),
                    Quoted(&detail.target)
                )?;
                (FILE, activity)
            }
            (Denial, _) if is_url || matches!(&*detail.operation, "connect" | "resolve a name") => {
                write!(
                    out,
                    r#""dst_endpoint":{{"name":{}}},"#,
                    Quoted(&detail.target)
                )?;
                (NETWORK, 5)
            }
            (RunStart | RunEnd | RunRefused | Program | Denial, _) => {
                write!(
                    out,
                    r#""process":{{"uid":"{}-{}""#,
                    self.trail,
                    row.run.filter(|_| kind != Program).unwrap_or(row.seq)
                )?;
                detail
                    .pid
                    .map_or(Ok(()), |pid| write!(out, r#","pid":{pid}"#))?;
                if !detail.argv.is_empty() {
                    // The words are escaped already, and lose only their quotes.
                    out.push_str(r#","cmd_line":""#);
                    let words = detail
                        .argv
                        .iter()
                        .filter_map(|word| word.get().strip_prefix('"')?.strip_suffix('"'));
                    out.extend(words.flat_map(|word| [" ", word]).skip(1));
                    out.push('"');
                }
                out.push_str("},");
                detail
                    .exit_code
                    .map_or(Ok(()), |code| write!(out, r#""exit_code":{code},"#))?;
                let launches = kind != Denial || matches!(&*detail.operation, "fork" | "exec");
                (
                    PROCESS,
                    if kind == RunEnd {
                        2
                    } else if launches {
                        1
                    } else {
                        OTHER
                    },
                )
            }
            (Request, _) => {
                const METHODS: [&str; 9] = [
                    "CONNECT", "DELETE", "GET", "HEAD", "OPTIONS", "POST", "PUT", "TRACE", "PATCH",
                ];
                write!(
                    out,
                    r#""dst_endpoint":{{"name":{},"port":{}}},"#,
                    Quoted(&detail.host),
                    detail.port
                )?;
                write!(
                    out,
                    r#""http_request":{{"url":{{"path":{}}}}},"#,
                    detail.path.map_or(r#""""#, RawValue::get)
                )?;
                (
                    HTTP,
                    METHODS
                        .iter()
                        .position(|method| *method == detail.method)
                        .map_or(OTHER, |index| index as u32 + 1),
                )
            }
            (Space | Policy | Approval, _) => {
                let name = detail
                    .approval
                    .map_or_else(|| row.space.unwrap_or(row.kind).into(), |id| id.to_string());
                write!(
                    out,
                    r#""entity":{{"type":"{kind}","name":{}}},"#,
                    Quoted(&name)
                )?;
                let activity = match &*detail.action {
                    "create" => 1,
                    "delete" => 4,
                    _ => 3,
                };
                (ENTITY, activity)
            }
            (Held, _) => {
                let path = detail.path.map_or(r#""""#, RawValue::get);
                write!(out, r#""entity":{{"type":"held copy","name":{path}}},"#)?;
                (ENTITY, if detail.action == "drop" { 4 } else { 3 })
            }
            (Folded | Pruned, _) => (BASE, OTHER),
        })
    }
}
