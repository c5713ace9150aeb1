//! A collective whose arguments make sense on this rank.

use actix_rdma::Region;

use super::{Algorithm, Run, algorithms::Moves, schedule::others};
use crate::{
    Array, Error, Reduction,
    member::Member,
    reduce::Kernel,
    wire::{Kind, Signature},
};

/// The bytes for each rank from which the ring is used. The `crossover` example measures where it overtakes.
const RING_FROM: usize = 256 << 10;

enum Plan {
    Barrier,
    Broadcast(Region, usize),
    Reduce(Region, Kernel, usize),
    AllReduce(Region, Kernel),
    ReduceScatter(Vec<Region>, Region, Kernel),
    Exchange(Moves),
}

pub(crate) struct Call {
    pub signature: Signature,
    plan: Plan,
}

/// The checks, which name this rank when they fail.
struct Check<'a>(&'a Member);

impl Check<'_> {
    fn that(&self, holds: bool, otherwise: std::fmt::Arguments<'_>) -> Result<(), Error> {
        if holds {
            Ok(())
        } else {
            Err(self.0.invalid(otherwise))
        }
    }

    fn writable(&self, outputs: &[Array]) -> Result<(), Error> {
        self.that(
            outputs.iter().all(|output| output.region().is_writable()),
            format_args!("an output is read-only"),
        )
    }

    /// `parts` has one array for each rank, and this rank's is to be copied from or to `own`.
    fn parts(&self, parts: &[Array], what: &str, own: Option<&Array>) -> Result<(), Error> {
        let (given, size) = (parts.len(), self.0.size());
        self.that(
            given == size,
            format_args!("it gave {given} {what}, but needs one for each of {size} ranks"),
        )?;
        let (ours, own) = (&parts[self.0.rank], own.unwrap_or(&parts[self.0.rank]));
        let is_alike = parts.iter().all(|part| part.dtype() == own.dtype());
        self.that(
            is_alike,
            format_args!("its inputs and outputs are not all of one dtype"),
        )?;
        let (a, b) = (ours.len(), own.len());
        self.that(
            a == b,
            format_args!("its own place among the {what} has {a} elements, where {b} are needed"),
        )
    }

    fn kernel(&self, data: &Array, reduction: Reduction) -> Result<Kernel, Error> {
        let refusal = || {
            self.0.invalid(format_args!(
                "{reduction} needs integers, not {}",
                data.dtype()
            ))
        };
        Kernel::new(data.dtype(), reduction).ok_or_else(refusal)
    }
}

fn signature(kind: Kind, like: &Array) -> Signature {
    Signature {
        kind,
        reduction: None,
        count: None,
        dtype: Some(like.dtype()),
        root: None,
        label: None,
    }
}

fn sends(member: &Member, inputs: &[Array]) -> Vec<(Vec<usize>, Region)> {
    others(member.rank, member.size())
        .map(|to| (vec![to], (&inputs[to]).into()))
        .collect()
}

fn receives(member: &Member, outputs: &[Array]) -> Vec<(usize, Region)> {
    others(member.rank, member.size())
        .map(|from| (from, (&outputs[from]).into()))
        .collect()
}

impl Call {
    pub fn barrier() -> Self {
        let signature = Signature {
            kind: Kind::Barrier,
            reduction: None,
            count: None,
            dtype: None,
            root: None,
            label: None,
        };
        Self {
            signature,
            plan: Plan::Barrier,
        }
    }

    pub fn broadcast(member: &Member, data: &Array, root: usize) -> Result<Self, Error> {
        member.check_rank(root)?;
        if member.rank != root {
            Check(member).writable(std::slice::from_ref(data))?;
        }
        let signature = Signature {
            count: Some(data.len()),
            root: Some(root),
            ..signature(Kind::Broadcast, data)
        };
        Ok(Self {
            signature,
            plan: Plan::Broadcast(data.into(), root),
        })
    }

    pub fn reduce(
        member: &Member,
        data: &Array,
        reduction: Reduction,
        root: usize,
    ) -> Result<Self, Error> {
        member.check_rank(root)?;
        if member.rank == root {
            Check(member).writable(std::slice::from_ref(data))?;
        }
        let (count, plan) = (
            Some(data.len()),
            Plan::Reduce(data.into(), Check(member).kernel(data, reduction)?, root),
        );
        let signature = Signature {
            reduction: Some(reduction),
            count,
            root: Some(root),
            ..signature(Kind::Reduce, data)
        };
        Ok(Self { signature, plan })
    }

    pub fn all_reduce(
        member: &Member,
        data: &Array,
        reduction: Reduction,
        algorithm: Algorithm,
    ) -> Result<Self, Error> {
        Check(member).writable(std::slice::from_ref(data))?;
        let kernel = Check(member).kernel(data, reduction)?;
        let kind = match algorithm {
            Algorithm::Ring => Kind::RingAllReduce,
            Algorithm::Auto if data.len() * kernel.width >= RING_FROM * member.size() => {
                Kind::RingAllReduce
            }
            Algorithm::Auto | Algorithm::HalvingDoubling => Kind::AllReduce,
        };
        let signature = Signature {
            reduction: Some(reduction),
            count: Some(data.len()),
            ..signature(kind, data)
        };
        Ok(Self {
            signature,
            plan: Plan::AllReduce(data.into(), kernel),
        })
    }

    pub fn reduce_scatter(
        member: &Member,
        inputs: &[Array],
        output: &Array,
        reduction: Reduction,
    ) -> Result<Self, Error> {
        Check(member).parts(inputs, "inputs", Some(output))?;
        Check(member).writable(std::slice::from_ref(output))?;
        let kernel = Check(member).kernel(output, reduction)?;
        let signature = Signature {
            reduction: Some(reduction),
            ..signature(Kind::ReduceScatter, output)
        };
        Ok(Self {
            signature,
            plan: Plan::ReduceScatter(
                inputs.iter().map(Region::from).collect(),
                output.into(),
                kernel,
            ),
        })
    }

    fn collecting(member: &Member, input: &Array, outputs: &[Array]) -> Result<Moves, Error> {
        Check(member).parts(outputs, "outputs", Some(input))?;
        Check(member).writable(outputs)?;
        let own = Some((input.into(), (&outputs[member.rank]).into()));
        Ok(Moves {
            sends: Vec::new(),
            receives: receives(member, outputs),
            own,
        })
    }

    pub fn all_gather(member: &Member, input: &Array, outputs: &[Array]) -> Result<Self, Error> {
        let sends = vec![(others(member.rank, member.size()).collect(), input.into())];
        let moves = Moves {
            sends,
            ..Self::collecting(member, input, outputs)?
        };
        Ok(Self {
            signature: signature(Kind::AllGather, input),
            plan: Plan::Exchange(moves),
        })
    }

    pub fn gather(
        member: &Member,
        input: &Array,
        outputs: &[Array],
        root: usize,
    ) -> Result<Self, Error> {
        member.check_rank(root)?;
        let moves = match member.rank == root {
            true => Self::collecting(member, input, outputs)?,
            false => Moves {
                sends: vec![(vec![root], input.into())],
                ..Moves::default()
            },
        };
        Ok(Self {
            signature: Signature {
                root: Some(root),
                ..signature(Kind::Gather, input)
            },
            plan: Plan::Exchange(moves),
        })
    }

    pub fn scatter(
        member: &Member,
        inputs: &[Array],
        output: &Array,
        root: usize,
    ) -> Result<Self, Error> {
        member.check_rank(root)?;
        Check(member).writable(std::slice::from_ref(output))?;
        let moves = if member.rank == root {
            Check(member).parts(inputs, "inputs", Some(output))?;
            Moves {
                sends: sends(member, inputs),
                receives: Vec::new(),
                own: Some(((&inputs[root]).into(), output.into())),
            }
        } else {
            Moves {
                receives: vec![(root, output.into())],
                ..Moves::default()
            }
        };
        Ok(Self {
            signature: Signature {
                root: Some(root),
                ..signature(Kind::Scatter, output)
            },
            plan: Plan::Exchange(moves),
        })
    }

    pub fn all_to_all(member: &Member, inputs: &[Array], outputs: &[Array]) -> Result<Self, Error> {
        Check(member).parts(inputs, "inputs", None)?;
        let own = &inputs[member.rank];
        let moves = Moves {
            sends: sends(member, inputs),
            ..Self::collecting(member, own, outputs)?
        };
        Ok(Self {
            signature: signature(Kind::AllToAll, own),
            plan: Plan::Exchange(moves),
        })
    }

    pub fn check_memory(&self, member: &Member) -> Result<(), Error> {
        let check = |region: &Region| member.check_memory(region);
        match &self.plan {
            Plan::Barrier => Ok(()),
            Plan::Broadcast(data, _) | Plan::Reduce(data, ..) | Plan::AllReduce(data, _) => {
                check(data)
            }
            Plan::ReduceScatter(inputs, output, _) => {
                inputs.iter().chain([output]).try_for_each(check)
            }
            Plan::Exchange(Moves {
                sends,
                receives,
                own,
            }) => {
                sends.iter().try_for_each(|(_, data)| check(data))?;
                receives.iter().try_for_each(|(_, into)| check(into))?;
                own.iter()
                    .try_for_each(|(input, output)| check(input).and_then(|()| check(output)))
            }
        }
    }

    pub(super) async fn run(self, run: &Run<'_>) -> Result<(), Error> {
        // Boxed, so that each op carries only its own state.
        match self.plan {
            Plan::AllReduce(data, kernel) => run.all_reduce(&data, kernel).await,
            Plan::Barrier => Box::pin(run.agree(0)).await,
            Plan::Broadcast(data, root) => Box::pin(run.broadcast(&data, root)).await,
            Plan::Reduce(data, kernel, root) => Box::pin(run.reduce(&data, kernel, root)).await,
            Plan::ReduceScatter(inputs, output, kernel) => {
                Box::pin(run.reduce_scatter(&inputs, &output, kernel)).await
            }
            Plan::Exchange(moves) => Box::pin(run.exchange(moves, None)).await,
        }
    }
}
