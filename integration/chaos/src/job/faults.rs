//! The faults of a job, and what is asked of the other parties during each and after it.

use std::time::Duration;

use actix_mesh::BoxError;

use super::parties::Job;
use crate::{
    network::Damage,
    party::protocol::{Order, Role, Step, TRAINER_RANKS},
};

const ROLES: [Role; 5] = [
    Role::Store,
    Role::Rank(0),
    Role::Rank(1),
    Role::Puller,
    Role::Follower,
];
const TRAINER: [Role; TRAINER_RANKS] = [Role::Rank(0), Role::Rank(1)];

/// How many steps the trainer must commit while the store or a generator is away.
const STEPS_MEANWHILE: u64 = 3;
/// The deadline of a get while the store is away.
const BRIEF: Duration = Duration::from_millis(50);

/// How a party is taken away.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Absence {
    /// It is killed, and started again.
    Kill,
    /// A short suspension.
    Suspension,
    /// One that lasts until the others have declared it dead.
    Silence,
    /// All its packets are dropped for as long.
    CutOff,
}

#[derive(Debug, Clone, Copy)]
pub enum Fault {
    Away(Absence, Role),
    /// Several parties are killed at once, and start again in any order.
    KillSeveral,
    /// While the trainer is away, a new generator starts. It then takes the place of the old one
    /// that has this role.
    Newcomer(Absence, Role),
}

/// Every kind of fault for every kind of party, shuffled.
pub fn deck(has_network: bool, random: &mut fastrand::Rng) -> Vec<Fault> {
    let mut absences = vec![Absence::Kill, Absence::Suspension, Absence::Silence];
    if has_network {
        absences.push(Absence::CutOff);
    }

    let mut deck = vec![Fault::KillSeveral];
    for absence in &absences {
        let rank = Role::Rank(random.usize(..TRAINER_RANKS));
        for role in [Role::Store, rank, Role::Puller, Role::Follower] {
            deck.push(Fault::Away(*absence, role));
        }
    }

    // One newcomer finds the trainer killed, and the other finds it declared dead.
    let mut generators = [Role::Puller, Role::Follower];
    random.shuffle(&mut generators);
    let silence = absences[random.usize(2..absences.len())];
    deck.push(Fault::Newcomer(Absence::Kill, generators[0]));
    deck.push(Fault::Newcomer(silence, generators[1]));

    random.shuffle(&mut deck);
    deck
}

pub async fn start_all(job: &mut Job<'_>) -> Result<(), BoxError> {
    start_in_any_order(job, &ROLES).await?;
    job.checker.count("jobs started");
    see_sync_resume(job).await
}

/// Causes a fault, lets it end, and sees that all goes on.
pub async fn inject(job: &mut Job<'_>, fault: Fault) -> Result<(), BoxError> {
    let key = job.checker.new_key();
    ask_a_client(job, &Order::Put(key), "a put never ends").await?;
    run_a_moment(job).await?;

    let kind = match fault {
        Fault::Away(absence, role) => {
            let meanwhile = async |job: &mut Job<'_>| see_others_go_on(job, role, key).await;
            take_away(job, absence, &[role], meanwhile).await?;
            format!("{absence:?}")
        }
        Fault::KillSeveral => {
            let mut roles = ROLES;
            job.random.shuffle(&mut roles);
            let victims = &roles[..job.random.usize(2..=ROLES.len())];

            take_away(job, Absence::Kill, victims, async |_| Ok(())).await?;
            format!("{fault:?}")
        }
        Fault::Newcomer(absence, role) => {
            start_newcomer(job, absence, role).await?;
            "Newcomer".to_owned()
        }
    };

    see_sync_resume(job).await?;
    ask_a_client(job, &Order::Get { key, limit: None }, "a get never ends").await?;

    job.checker.count(format!("job faults: {kind}"));
    Ok(())
}

/// Keeps the victims away for a moment, and until `meanwhile` has ended.
async fn take_away(
    job: &mut Job<'_>,
    absence: Absence,
    victims: &[Role],
    meanwhile: impl AsyncFnOnce(&mut Job<'_>) -> Result<(), BoxError>,
) -> Result<(), BoxError> {
    let mut suspended = Vec::new();
    let mut damage = None;

    match absence {
        Absence::Kill => job.kill(victims),
        Absence::Suspension | Absence::Silence => {
            suspended.extend(victims.iter().map(|role| job.member(*role).process()));
            for process in &suspended {
                process.suspend().await;
            }
        }
        Absence::CutOff => {
            let groups = victims.iter().filter_map(|role| job.member(*role).group);
            damage = Some(Damage::cut_off(groups)?);
        }
    }

    if matches!(absence, Absence::Silence | Absence::CutOff) {
        await_verdicts(job, victims).await?;
    }
    run_a_moment(job).await?;
    if absence != Absence::Suspension {
        meanwhile(job).await?;
    }

    for process in suspended {
        process.resume();
    }
    if let Some(damage) = damage {
        damage.heal()?;
    }
    if absence == Absence::Kill {
        start_in_any_order(job, victims).await?;
    }
    Ok(())
}

async fn run_a_moment(job: &mut Job<'_>) -> Result<(), BoxError> {
    let length = Duration::from_millis(job.random.u64(10..150));
    job.run_for(length).await
}

async fn start_in_any_order(job: &mut Job<'_>, roles: &[Role]) -> Result<(), BoxError> {
    let mut roles = roles.to_vec();
    job.random.shuffle(&mut roles);

    for (index, role) in roles.into_iter().enumerate() {
        if index > 0 {
            run_a_moment(job).await?;
        }
        job.start(role).await?;
    }
    Ok(())
}

async fn await_verdicts(job: &mut Job<'_>, victims: &[Role]) -> Result<(), BoxError> {
    for victim in victims {
        let order = Order::AwaitVerdicts(job.ids(*victim));
        job.order(|role| !victims.contains(&role), &order);
    }
    job.await_answers("M5 is broken: a silence is not reported")
        .await
}

/// Only the trainer's absence may hold up commits, or the generators that are left.
async fn see_others_go_on(job: &mut Job<'_>, away: Role, key: u64) -> Result<(), BoxError> {
    if away.is_rank() {
        return Ok(());
    }

    if away == Role::Store {
        let limit = Some(BRIEF);
        ask_a_client(job, &Order::Get { key, limit }, "a get misses its deadline").await?;
    }

    let step = Step {
        version: job.step.version + STEPS_MEANWHILE,
        ..job.step
    };
    job.await_commit(step).await?;

    let is_left = |role: Role| role.is_generator() && role != away;
    job.order(is_left, &Order::AwaitStep(step));
    job.await_answers("S6 is broken: a generator waits for a party that it doesn't need")
        .await
}

async fn start_newcomer(job: &mut Job<'_>, absence: Absence, role: Role) -> Result<(), BoxError> {
    // A pull that the trainer's end interrupts leaves no whole version to give. A follower always
    // has one.
    if role == Role::Puller {
        job.is_resting = true;
        job.order(|other| other == role, &Order::AwaitStep(job.step));
        job.await_answers("S6 is broken: the last version never arrives")
            .await?;
    }

    let meanwhile = async |job: &mut Job<'_>| {
        job.start(role).await?;
        job.order(|other| other == role, &Order::AwaitStep(Step::default()));
        job.await_answers("S6 is broken: a newcomer gets no version from its peers")
            .await?;

        job.kill(&[role]);
        job.is_resting = false;
        Ok(())
    };
    take_away(job, absence, &TRAINER, meanwhile).await
}

/// With every party there, each generator must get a version that is yet to be committed, the store
/// must hear of that, and the mail must go round.
async fn see_sync_resume(job: &mut Job<'_>) -> Result<(), BoxError> {
    let fresh = job.step.next();
    let version = fresh.version;
    job.order(Role::is_generator, &Order::AwaitStep(fresh));
    job.order(|role| role == Role::Store, &Order::AwaitMembers { version });
    job.await_answers("S6 is broken: sync doesn't resume")
        .await?;

    // Each writes to its two neighbours in a ring, so both ends of a pair reconnect at once.
    for (index, role) in ROLES.into_iter().enumerate() {
        let neighbour = |distance| job.ids(ROLES[(index + distance) % ROLES.len()]).mail;
        let order = Order::Meet([1, ROLES.len() - 1].map(neighbour).into());
        job.order(|other| other == role, &order);
    }
    job.await_answers("M5 is broken: procs that are alive can't reconnect")
        .await
}

/// Gives an order to any one party but the store.
async fn ask_a_client(job: &mut Job<'_>, order: &Order, otherwise: &str) -> Result<(), BoxError> {
    let client = ROLES[job.random.usize(1..ROLES.len())];
    job.order(|role| role == client, order);
    job.await_answers(&format!("S6 is broken: {otherwise}"))
        .await
}
