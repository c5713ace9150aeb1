//! Reads a process's rank and its job's layout from the variables that launchers set.

use std::str::FromStr;

use crate::{SettingError, limits::MAX_RANKS};

const DEFAULT_PORT: u16 = 29_600;

/// The port of a job whose launcher has taken `torch` for itself.
///
/// People put jobs on ports near each other, so ours must be far from all of those. It is above the range that Linux
/// hands out by itself. The modulus is prime, so that round numbers don't collide.
fn port_beside(torch: u16) -> u16 {
    61_000 + torch % 4523
}

/// One launcher's names for: rank, world size, local rank, local size.
type Names = [&'static str; 4];

/// The innermost first, since torchrun and mpirun are often started by srun.
const LAUNCHERS: [Names; 5] = [
    ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"],
    [
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ],
    // A batch script has SLURM_PROCID and SLURM_NTASKS too, but only srun's tasks have a step.
    [
        "SLURM_PROCID",
        "SLURM_STEP_NUM_TASKS",
        "SLURM_LOCALID",
        "SLURM_STEP_TASKS_PER_NODE",
    ],
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
    [
        "JOB_COMPLETION_INDEX",
        "WORLD_SIZE",
        "LOCAL_RANK",
        "LOCAL_WORLD_SIZE",
    ],
];

pub(super) fn rank_variables() -> impl Iterator<Item = &'static str> {
    LAUNCHERS.into_iter().map(|names| names[0])
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Launcher {
    pub rank: usize,
    pub world_size: usize,
    pub local_rank: Option<u32>,
    /// Whether all ranks are on this host, if the launcher says.
    pub one_host: Option<bool>,
    /// Rank 0's host, if the launcher says.
    pub first_host: Option<String>,
    pub port: u16,
    /// Tells this job from others that might come to the same port.
    pub job: String,
}

type Lookup<'a> = &'a (dyn Fn(&str) -> Option<String> + Sync);

fn number<T: FromStr>(get: Lookup<'_>, name: &str) -> Result<Option<T>, SettingError> {
    get(name)
        .map(|text| {
            text.parse()
                .map_err(|_| SettingError::new(name, text, "a whole number"))
        })
        .transpose()
}

impl Launcher {
    pub fn detect(get: Lookup<'_>) -> Result<Option<Self>, SettingError> {
        let is_set = |names: &&Names| names[..2].iter().all(|name| get(name).is_some());
        // mpirun under srun starts a daemon a node, whose Slurm variables its ranks inherit.
        let hydra = LAUNCHERS
            .iter()
            .find(|names| names[3] == "MPI_LOCALNRANKS" && get(names[3]).is_some());
        let found = LAUNCHERS[..2]
            .iter()
            .chain(hydra)
            .chain(&LAUNCHERS[2..])
            .find(is_set);
        let Some(&[rank_name, size_name, local_rank, local_size]) = found else {
            return Ok(None);
        };
        let (rank, world_size) = (
            number(get, rank_name)?.unwrap_or(0),
            number(get, size_name)?.unwrap_or(0),
        );
        if !(1..=MAX_RANKS).contains(&world_size) {
            return Err(SettingError::new(
                size_name,
                world_size.to_string(),
                format!("from 1 to {MAX_RANKS}"),
            ));
        }
        if rank >= world_size {
            return Err(SettingError::new(
                rank_name,
                rank.to_string(),
                format!("less than {size_name}, {world_size}"),
            ));
        }
        let is_slurm = rank_name == "SLURM_PROCID";
        let slurm_number = |name| {
            get(name)
                .and_then(|text| text.parse::<u64>().ok())
                .unwrap_or(0)
        };
        let port = match number::<u16>(get, "MASTER_PORT")? {
            Some(torch) => port_beside(torch),
            // Slurm puts several jobs, and steps of a job, on one node.
            None if is_slurm => {
                DEFAULT_PORT
                    + ((slurm_number("SLURM_JOB_ID") % 100) * 10
                        + slurm_number("SLURM_STEP_ID") % 10) as u16
            }
            None => DEFAULT_PORT,
        };
        let slurm_hosts = || {
            [
                "SLURM_STEP_NODELIST",
                "SLURM_JOB_NODELIST",
                "SLURM_NODELIST",
            ]
            .into_iter()
            .find_map(get)
        };
        let job_names: &[&str] = match rank_name {
            "RANK" => &["TORCHELASTIC_RUN_ID", "MASTER_PORT"],
            "SLURM_PROCID" => &["SLURM_JOB_ID", "SLURM_STEP_ID"],
            _ => &["PMIX_NAMESPACE"],
        };
        Ok(Some(Self {
            rank,
            world_size,
            local_rank: number(get, local_rank)?,
            // Slurm writes several nodes as `2(x3),1`, which is no number.
            one_host: get(local_size)
                .map(|count| count.parse() == Ok(world_size))
                .or((world_size == 1).then_some(true)),
            first_host: get("MASTER_ADDR").or_else(|| slurm_hosts().map(|list| first_host(&list))),
            port,
            job: job_names
                .iter()
                .filter_map(|name| get(name))
                .collect::<Vec<_>>()
                .join("."),
        }))
    }
}

/// The first name of a Slurm host list, such as `rack[1-2]-node[03-07,9],login1`.
fn first_host(list: &str) -> String {
    let (mut host, mut in_brackets, mut skipping) = (String::new(), false, false);
    for character in list.chars() {
        match character {
            '[' | ']' => (in_brackets, skipping) = (character == '[', false),
            '-' | ',' if in_brackets => skipping = true,
            ',' | ' ' => break,
            _ if skipping => {}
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

    const SRUN: &str = "SLURM_PROCID=5 SLURM_NTASKS=7 SLURM_STEP_NUM_TASKS=7 SLURM_LOCALID=1 SLURM_JOB_ID=4242 \
        SLURM_STEP_ID=3 SLURM_STEP_TASKS_PER_NODE=2(x3),1 SLURM_STEP_NODELIST=gpu[08-10,12] SLURM_JOB_NODELIST=gpu[01-12]";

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
