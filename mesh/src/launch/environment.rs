//! Reads a process's rank and its job's layout from the variables that launchers set.

use std::str::FromStr;

use crate::{SettingError, limits::MAX_RANKS, settings};

const DEFAULT_PORT: u16 = 29_600;

/// The port of a job whose launcher has taken `torch` for itself.
///
/// People put jobs on ports near each other, so ours must be far from all of those. It is above the
/// range that Linux hands out by itself. The modulus is prime, so that round numbers don't collide.
fn port_beside(torch: u16) -> u16 {
    61_000 + torch % 4523
}

/// The names of one launcher's variables.
#[derive(Clone, Copy, PartialEq)]
struct Variables {
    rank: &'static str,
    world_size: &'static str,
    local_rank: &'static str,
    /// The number of ranks on this host.
    local_size: &'static str,
    /// Those that together tell one job from another.
    job: &'static [&'static str],
}

const TORCHRUN: Variables = Variables {
    rank: "RANK",
    world_size: "WORLD_SIZE",
    local_rank: "LOCAL_RANK",
    local_size: "LOCAL_WORLD_SIZE",
    job: &["TORCHELASTIC_RUN_ID", "MASTER_PORT"],
};

const OPEN_MPI: Variables = Variables {
    rank: "OMPI_COMM_WORLD_RANK",
    world_size: "OMPI_COMM_WORLD_SIZE",
    local_rank: "OMPI_COMM_WORLD_LOCAL_RANK",
    local_size: "OMPI_COMM_WORLD_LOCAL_SIZE",
    job: &["PMIX_NAMESPACE"],
};

/// A batch script has `SLURM_PROCID` and `SLURM_NTASKS` too, but only srun's tasks have a step.
const SLURM: Variables = Variables {
    rank: "SLURM_PROCID",
    world_size: "SLURM_STEP_NUM_TASKS",
    local_rank: "SLURM_LOCALID",
    local_size: "SLURM_STEP_TASKS_PER_NODE",
    job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
};

/// The mpirun of MPICH and of Intel MPI.
const HYDRA: Variables = Variables {
    rank: "PMI_RANK",
    world_size: "PMI_SIZE",
    local_rank: "MPI_LOCALRANKID",
    local_size: "MPI_LOCALNRANKS",
    job: &["PMIX_NAMESPACE"],
};

/// An indexed job.
const KUBERNETES: Variables = Variables {
    rank: "JOB_COMPLETION_INDEX",
    job: &["PMIX_NAMESPACE"],
    ..TORCHRUN
};

/// The innermost first, since torchrun and mpirun are often started by srun.
const LAUNCHERS: [Variables; 5] = [TORCHRUN, OPEN_MPI, SLURM, HYDRA, KUBERNETES];

/// Slurm's lists of hosts, the narrowest first.
const SLURM_HOST_LISTS: [&str; 3] = [
    "SLURM_STEP_NODELIST",
    "SLURM_JOB_NODELIST",
    "SLURM_NODELIST",
];

pub(super) fn rank_variables() -> impl Iterator<Item = &'static str> {
    LAUNCHERS.into_iter().map(|variables| variables.rank)
}

/// Whether a launcher sets this variable to tell a process that it is a rank. torch, MPI and the
/// libraries above them go by some that we don't read.
pub(crate) fn is_rank_variable(name: &str) -> bool {
    const PREFIXES: [&str; 4] = ["TORCHELASTIC_", "OMPI_COMM_WORLD_", "PMI_", "PMIX_"];
    const OTHERS: [&str; 7] = [
        "GROUP_RANK",
        "GROUP_WORLD_SIZE",
        "ROLE_NAME",
        "ROLE_RANK",
        "ROLE_WORLD_SIZE",
        "SLURM_NPROCS",
        "SLURM_NTASKS",
    ];

    let is_among =
        |of: &Variables| [of.rank, of.world_size, of.local_rank, of.local_size].contains(&name);
    let is_setting = name.starts_with("PMIX_MCA_");

    LAUNCHERS.iter().any(is_among)
        || OTHERS.contains(&name)
        || (PREFIXES.iter().any(|prefix| name.starts_with(prefix)) && !is_setting)
}

/// What the launcher says of this process and its job.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Launcher {
    pub rank: usize,
    pub world_size: usize,
    pub local_rank: Option<u32>,
    /// Whether all ranks are on this host, if the launcher says.
    pub one_host: Option<bool>,
    /// Rank 0's host, if the launcher says.
    pub first_host: Option<String>,
    /// The port of the rendezvous, unless the user gives one.
    pub port: u16,
    /// Tells this job from others that might come to the same port.
    pub job: String,
    /// The launcher restarts all ranks or none, so a new rank 0 is always that of another job.
    pub restarts_together: bool,
}

/// A process's place in the job that a launcher has started it in.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct JobRank {
    /// The launcher's id for the job. Jobs that follow each other may have the same.
    pub job: String,
    /// This process's rank.
    pub rank: usize,
    /// How many ranks the job has.
    pub world_size: usize,
}

impl JobRank {
    /// Reads it from the environment. `None` unless a launcher has set a rank and an id.
    pub fn of_this_process() -> Option<Self> {
        let launcher = Launcher::detect(&settings::text).ok()??;

        (!launcher.job.is_empty()).then_some(Self {
            job: launcher.job,
            rank: launcher.rank,
            world_size: launcher.world_size,
        })
    }
}

/// Reads an environment variable. Tests pass their own.
type Lookup<'a> = &'a (dyn Fn(&str) -> Option<String> + Sync);

impl Launcher {
    /// `None` if no launcher started this process.
    pub fn detect(get: Lookup<'_>) -> Result<Option<Self>, SettingError> {
        let Some(names) = innermost(get) else {
            return Ok(None);
        };

        let rank = number(get, names.rank)?.unwrap_or(0);
        let world_size = number(get, names.world_size)?.unwrap_or(0);
        if !(1..=MAX_RANKS).contains(&world_size) {
            let expected = format!("from 1 to {MAX_RANKS}");
            return Err(SettingError::new(
                names.world_size,
                world_size.to_string(),
                expected,
            ));
        }
        if rank >= world_size {
            let expected = format!("less than {}, {world_size}", names.world_size);
            return Err(SettingError::new(names.rank, rank.to_string(), expected));
        }

        let one_host = match get(names.local_size) {
            // Slurm writes several nodes as `2(x3),1`, which is no number.
            Some(count) => Some(count.parse() == Ok(world_size)),
            None if world_size == 1 => Some(true),
            None => None,
        };
        let job = Vec::from_iter(names.job.iter().filter_map(|name| get(name)));

        Ok(Some(Self {
            rank,
            world_size,
            port: port(get, names)?,
            local_rank: number(get, names.local_rank)?,
            one_host,
            first_host: rank_zero_host(get),
            job: job.join("."),
            restarts_together: get("TORCHELASTIC_RESTART_COUNT").is_some(),
        }))
    }
}

/// The variables of the launcher that started this very process.
fn innermost(get: Lookup<'_>) -> Option<Variables> {
    let is_set = |names: &Variables| get(names.rank).is_some() && get(names.world_size).is_some();
    let found = LAUNCHERS.into_iter().find(is_set)?;

    // mpirun under srun starts a daemon a node, whose Slurm variables its ranks inherit. srun may
    // set `PMI_RANK` by itself too, but only mpirun counts the local ranks.
    if found == SLURM && is_set(&HYDRA) && get(HYDRA.local_size).is_some() {
        return Some(HYDRA);
    }
    Some(found)
}

fn number<T: FromStr>(get: Lookup<'_>, name: &str) -> Result<Option<T>, SettingError> {
    let Some(text) = get(name) else {
        return Ok(None);
    };

    match text.parse() {
        Ok(number) => Ok(Some(number)),
        Err(_) => Err(SettingError::new(name, text, "a whole number")),
    }
}

fn port(get: Lookup<'_>, names: Variables) -> Result<u16, SettingError> {
    if let Some(torch) = number(get, "MASTER_PORT")? {
        return Ok(port_beside(torch));
    }
    if names != SLURM {
        return Ok(DEFAULT_PORT);
    }

    // Slurm puts several jobs, and steps of a job, on one node.
    let id = |name| number::<u64>(get, name).ok().flatten().unwrap_or(0);
    let job = id("SLURM_JOB_ID") % 100;
    let step = id("SLURM_STEP_ID") % 10;
    Ok(DEFAULT_PORT + (job * 10 + step) as u16)
}

fn rank_zero_host(get: Lookup<'_>) -> Option<String> {
    if let Some(host) = get("MASTER_ADDR") {
        return Some(host);
    }

    let list = SLURM_HOST_LISTS.into_iter().find_map(get)?;
    Some(first_host(&list))
}

/// The first name of a Slurm host list, such as `rack[1-2]-node[03-07,9],login1`.
fn first_host(list: &str) -> String {
    let mut host = String::new();
    let mut in_brackets = false;
    // Within brackets, only the first number counts.
    let mut is_skipping = false;

    for character in list.chars() {
        match character {
            '[' | ']' => {
                in_brackets = character == '[';
                is_skipping = false;
            }
            '-' | ',' if in_brackets => is_skipping = true,
            ',' | ' ' => break,
            _ if is_skipping => {}
            _ => host.push(character),
        }
    }
    host
}

#[cfg(test)]
mod tests {
    use super::*;

    fn detect(variables: &str) -> Result<Option<Launcher>, SettingError> {
        let pairs: Vec<_> = variables
            .split_whitespace()
            .filter_map(|pair| pair.split_once('='))
            .collect();
        Launcher::detect(&|name| {
            pairs
                .iter()
                .find(|(key, _)| *key == name)
                .map(|(_, value)| value.to_string())
        })
    }

    const SRUN: &str = "SLURM_PROCID=5 SLURM_NTASKS=7 SLURM_STEP_NUM_TASKS=7 SLURM_LOCALID=1 \
        SLURM_JOB_ID=4242 SLURM_STEP_ID=3 SLURM_STEP_TASKS_PER_NODE=2(x3),1 \
        SLURM_STEP_NODELIST=gpu[08-10,12] SLURM_JOB_NODELIST=gpu[01-12]";

    #[test]
    fn srun_is_read_from_its_step() {
        let expected = Launcher {
            rank: 5,
            world_size: 7,
            local_rank: Some(1),
            one_host: Some(false),
            first_host: Some("gpu08".into()),
            port: 29_600 + 423,
            job: "4242.3".into(),
            restarts_together: false,
        };
        assert_eq!(detect(SRUN), Ok(Some(expected)));
    }

    #[test]
    fn a_batch_script_is_no_rank() {
        assert_eq!(
            detect("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_JOB_NODELIST=gpu[01-12]"),
            Ok(None)
        );
    }

    #[test]
    fn the_innermost_launcher_wins() {
        let torchrun = detect(&format!(
            "{SRUN} RANK=1 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=29500"
        ));
        let Launcher {
            rank,
            one_host,
            first_host,
            port,
            ..
        } = torchrun.unwrap().unwrap();
        assert_eq!(
            (rank, one_host, first_host.as_deref(), port),
            (1, Some(true), Some("a"), 63_362)
        );
        assert_eq!(
            detect(&format!("{SRUN} PMI_RANK=2 PMI_SIZE=3 MPI_LOCALNRANKS=1"))
                .unwrap()
                .unwrap()
                .rank,
            2
        );
        assert_eq!(
            detect("JOB_COMPLETION_INDEX=3 WORLD_SIZE=4")
                .unwrap()
                .unwrap()
                .rank,
            3
        );
    }

    #[test]
    fn jobs_on_nearby_ports_stay_apart() {
        let torch = 27_000..31_500;
        let ours: std::collections::HashSet<_> = torch.clone().map(port_beside).collect();
        assert_eq!(ours.len(), torch.len());
        assert!((0..=u16::MAX).all(|port| port_beside(port) > 60_999 && port_beside(port) != port));
    }

    #[test]
    fn bad_ranks_are_named() {
        assert!(
            detect("RANK=2 WORLD_SIZE=2")
                .unwrap_err()
                .to_string()
                .contains("less than WORLD_SIZE")
        );
        assert!(
            detect("RANK=first WORLD_SIZE=2")
                .unwrap_err()
                .to_string()
                .starts_with("RANK is \"first\"")
        );
    }

    #[test]
    fn host_lists_give_their_first_name() {
        for (list, first) in [
            ("node7", "node7"),
            ("a-1,b-2", "a-1"),
            ("nid[00008-00011]", "nid00008"),
            ("n[3,1],m[1-2]", "n3"),
            (
                "rack[1-2]-node[03-07,9].example,login1",
                "rack1-node03.example",
            ),
        ] {
            assert_eq!(first_host(list), first);
        }
    }
}
