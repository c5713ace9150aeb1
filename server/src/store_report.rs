//! A store's status, for people and for programs.

use std::collections::HashSet;

use actix_tensor_store::{FeedStatus, PullStatus, Status};
use serde_json::{Value, json};

use crate::text::{or_dash, table};

const MEGABYTE: f64 = 1e6;

pub(crate) fn json(status: &Status) -> Value {
    let volumes = status.volumes.iter().map(|usage| {
        json!({"proc": usage.volume.proc().first().to_string(), "used": usage.used, "limit": usage.limit})
    });

    json!({
        "address": status.address,
        "members": status.members,
        "volumes": Vec::from_iter(volumes),
        "feeds": status.feeds,
    })
}

pub(crate) fn tables(status: &Status) -> String {
    let used: usize = status.volumes.iter().map(|volume| volume.used).sum();
    let limit: usize = status.volumes.iter().map(|volume| volume.limit).sum();
    let mut text = format!(
        "store at {}: {:.1} of {:.0} MB used\n\n",
        status.address,
        used as f64 / MEGABYTE,
        limit as f64 / MEGABYTE
    );

    let members = status.members.iter().map(|member| {
        vec![
            address_of(&member.proc),
            member.host.escape_debug().to_string(),
            member.pid.to_string(),
            member.program.escape_debug().to_string(),
            if member.is_silent { "silent" } else { "up" }.to_owned(),
        ]
    });
    text += &table(
        &["MEMBER", "HOST", "PID", "PROGRAM", "STATE"],
        members,
        "no members",
    );

    for feed in &status.feeds {
        text += &describe_feed(feed);
    }
    if status.feeds.is_empty() {
        text += "\nno feeds\n";
    }
    text
}

fn describe_feed(feed: &FeedStatus) -> String {
    let publishers = feed.publishers.iter().map(|one| address_of(&one.proc));
    let trainer = match Vec::from_iter(publishers).as_slice() {
        [] => "no trainer".to_owned(),
        [first, ..] => format!(
            "{} of {} ranks, the first at {first}",
            feed.publishers.len(),
            feed.ranks
        ),
    };
    let version = or_dash(feed.version);

    let subscribers = feed.subscribers.iter().map(|subscriber| {
        let mut version = or_dash(subscriber.version);
        if subscriber.is_of_earlier_trainer {
            version += " (earlier trainer)";
        }

        let mut row = vec![
            address_of(&subscriber.proc),
            version,
            or_dash(subscriber.lag),
            or_dash(subscriber.fetched),
        ];
        row.extend(subscriber.last_pull.iter().flat_map(describe_pull));
        row
    });
    let header = [
        "SUBSCRIBER",
        "VERSION",
        "LAG",
        "FETCHED",
        "LAST PULL",
        "PATH",
        "RATE",
    ];

    let subscribers = table(&header, subscribers, "no subscribers");
    format!(
        "\nfeed {:?}: version {version}, {trainer}\n{}{subscribers}",
        feed.name,
        describe_jobs(feed)
    )
}

/// Nothing, unless the ranks are of several jobs.
fn describe_jobs(feed: &FeedStatus) -> String {
    let jobs: HashSet<_> = feed.publishers.iter().flat_map(|one| &one.job).collect();
    if jobs.len() < 2 {
        return String::new();
    }

    let ranks = feed.publishers.iter().map(|one| {
        vec![
            address_of(&one.proc),
            one.rank.to_string(),
            one.job.as_deref().unwrap_or("-").escape_debug().to_string(),
        ]
    });
    let ranks = table(&["PUBLISHER", "RANK", "JOB"], ranks, "");
    format!(
        "pulls wait, because the ranks are of {} jobs:\n{ranks}",
        jobs.len()
    )
}

/// Its time, its path and its rate.
fn describe_pull(pull: &PullStatus) -> [String; 3] {
    let transports = pull.transports.iter().map(|transport| transport.name());
    let source = match pull.relayed_bytes {
        _ if pull.bytes == 0 => "nothing to read",
        0 if pull.is_delta => "delta from trainer",
        0 => "from trainer",
        relayed if relayed == pull.bytes => "from peers",
        _ => "from trainer and peers",
    };
    let detour = if pull.staged_bytes > 0 {
        ", staged"
    } else {
        ""
    };
    let transports = Vec::from_iter(transports).join("+");
    let path = format!("{transports} {source}{detour}");

    [
        format!("{:.3} s", pull.seconds),
        path.trim_start().to_owned(),
        format!("{:.1} MB/s", pull.bytes_per_second / MEGABYTE),
    ]
}

/// The part of a proc's id that people know it by.
fn address_of(proc: &str) -> String {
    proc.split('#').next().unwrap_or(proc).to_owned()
}
