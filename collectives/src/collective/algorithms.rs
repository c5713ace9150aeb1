//! The collectives, in terms of sends and receives.

use std::ops::Range;

use actix_rdma::Region;
use futures_util::future::{join, join_all};

use super::{
    Run,
    schedule::{self, Step},
};
use crate::{
    Dtype, Error, Reduction,
    payload::{self, overlap},
    reduce::Kernel,
    wire::{INLINE_LIMIT, Kind},
};

/// Steps of data that moves while the ranks agree. They are beyond those of any schedule.
const FIRST_MOVE: u32 = 1 << 30;
const SECOND_MOVE: u32 = FIRST_MOVE + 1;

/// What one rank sends and receives in a collective whose parts all move directly.
#[derive(Default)]
pub(crate) struct Moves {
    /// To and from other ranks.
    pub sends: Vec<(Vec<usize>, Region)>,
    pub receives: Vec<(usize, Region)>,
    /// From an input of this rank to an output.
    pub own: Option<(Region, Region)>,
}

impl Moves {
    /// Over all ranks this sums to zero if each part is as long as its receiver expects.
    fn balance(&self, rank: usize) -> u64 {
        let mix = |state: u64, word: usize| {
            let mixed = (state ^ word as u64)
                .wrapping_add(1)
                .wrapping_mul(0x9e37_79b9_7f4a_7c15);
            mixed ^ mixed >> 29
        };
        let mark = |from: usize, to: usize, region: &Region| {
            [from, to, region.len(), 0].into_iter().fold(0, mix)
        };
        let sent = self
            .sends
            .iter()
            .flat_map(|(ranks, region)| ranks.iter().map(move |to| mark(rank, *to, region)));
        let received = self
            .receives
            .iter()
            .map(|(from, region)| mark(*from, rank, region).wrapping_neg());
        sent.chain(received).fold(0, u64::wrapping_add)
    }
}

async fn both(
    a: impl Future<Output = Result<(), Error>>,
    b: impl Future<Output = Result<(), Error>>,
) -> Result<(), Error> {
    let (a, b) = join(a, b).await;
    a.and(b)
}

impl Run<'_> {
    fn place(&self) -> (usize, usize) {
        (self.member.rank, self.member.size())
    }

    fn elements(
        &self,
        data: &Region,
        range: Range<usize>,
        kernel: Kernel,
    ) -> Result<Region, Error> {
        self.local(data.slice(range.start * kernel.width..range.end * kernel.width))
    }

    fn alloc(&self, len: usize) -> Result<Region, Error> {
        self.local(self.member.rdma.alloc(len)).map(Region::from)
    }

    async fn duplicate(&self, region: &Region) -> Result<Region, Error> {
        let copy = self.alloc(region.len())?;
        self.local(payload::copy(&copy, region).await)
            .map(|()| copy)
    }

    async fn follow(&self, steps: Vec<Step>, data: &Region, kernel: Kernel) -> Result<(), Error> {
        for Step {
            number,
            send,
            receive,
            combines,
        } in steps
        {
            let send = async {
                let Some((to, range)) = send else {
                    return Ok(());
                };
                self.send(&[to], number, &self.elements(data, range, kernel)?)
                    .await
            };
            let receive = async {
                let Some((from, range)) = receive else {
                    return Ok(());
                };
                self.receive(
                    from,
                    number,
                    &self.elements(data, range, kernel)?,
                    combines.then_some(kernel),
                )
                .await
            };
            // The send is first: where the two cover the same elements, it is inline and copies them at once.
            both(send, receive).await?;
        }
        Ok(())
    }

    async fn combine_everywhere(&self, data: &Region, kernel: Kernel) -> Result<(), Error> {
        let ((rank, ranks), count) = (self.place(), data.len() / kernel.width);
        let steps = match self.signature.kind {
            Kind::RingAllReduce => schedule::ring(rank, ranks, count),
            _ => schedule::halving_doubling(rank, ranks, count, INLINE_LIMIT / kernel.width),
        };
        self.follow(steps, data, kernel).await
    }

    /// Ends once all ranks have begun this collective, with one signature and with lengths that fit.
    ///
    /// An all-reduce needs no such step: some message of its own passes between any two camps of ranks that disagree.
    pub async fn agree(&self, balance: u64) -> Result<(), Error> {
        let total = Region::from(balance.to_ne_bytes().to_vec());
        self.combine_everywhere(
            &total,
            Kernel::new(Dtype::U64, Reduction::Sum).expect("integers can be summed"),
        )
        .await?;
        if self.local(total.to_vec())? == [0; 8] {
            return Ok(());
        }
        // The rank that gets the wrong length will say which it is.
        self.await_failure(self.member.rank).await
    }

    fn narrow_width(&self) -> usize {
        self.signature.dtype.map_or(1, Dtype::size)
    }

    /// What `kernel` combines for `data`: the memory itself, unless it is averaged in a wider type.
    async fn widened(&self, data: &Region, kernel: Kernel) -> Result<Region, Error> {
        let width = self.narrow_width();
        let Some(mean) = kernel.mean.filter(|_| kernel.width != width) else {
            return Ok(data.clone());
        };
        let wide = self.alloc(data.len() / width * kernel.width)?;
        self.local(payload::convert((&wide, kernel.width), (data, width), mean.widen).await)
            .map(|()| wide)
    }

    /// Turns sums into averages, if those were asked for. Otherwise the two regions are the same.
    async fn finish(&self, output: &Region, sums: &Region, kernel: Kernel) -> Result<(), Error> {
        let Some(mean) = kernel.mean else {
            return Ok(());
        };
        let divide = |into: &mut [u8], from: &[u8]| (mean.divide)(into, from, self.member.size());
        self.local(
            payload::convert((output, self.narrow_width()), (sums, kernel.width), divide).await,
        )
    }

    pub async fn all_reduce(&self, data: &Region, kernel: Kernel) -> Result<(), Error> {
        let sums = self.widened(data, kernel).await?;
        self.combine_everywhere(&sums, kernel).await?;
        self.finish(data, &sums, kernel).await
    }

    pub async fn reduce(&self, data: &Region, kernel: Kernel, root: usize) -> Result<(), Error> {
        let ((rank, ranks), sums) = (self.place(), self.widened(data, kernel).await?);
        if sums.len() <= INLINE_LIMIT {
            // The ranks must agree anyway, and small data rides along for nothing.
            let ours = if rank == root {
                sums.clone()
            } else {
                self.duplicate(&sums).await?
            };
            self.combine_everywhere(&ours, kernel).await?;
        } else {
            let piece = |owner| {
                self.elements(
                    &sums,
                    schedule::piece(sums.len() / kernel.width, ranks, owner),
                    kernel,
                )
            };
            let pieces = (0..ranks).map(piece).collect::<Result<Vec<_>, _>>()?;
            let ours = if rank == root {
                pieces[rank].clone()
            } else {
                self.alloc(pieces[rank].len())?
            };
            self.exchange(self.scattered(&pieces, &ours), Some(kernel))
                .await?;
            let moves = match rank == root {
                true => Moves {
                    receives: self
                        .others()
                        .map(|from| (from, pieces[from].clone()))
                        .collect(),
                    ..Moves::default()
                },
                false => Moves {
                    sends: vec![(vec![root], ours)],
                    ..Moves::default()
                },
            };
            self.carry_out(&moves, SECOND_MOVE, None).await?;
        }
        if rank == root {
            self.finish(data, &sums, kernel).await
        } else {
            Ok(())
        }
    }

    pub async fn reduce_scatter(
        &self,
        inputs: &[Region],
        output: &Region,
        kernel: Kernel,
    ) -> Result<(), Error> {
        let mut pieces = Vec::with_capacity(inputs.len());
        for input in inputs {
            pieces.push(self.widened(input, kernel).await?);
        }
        let sums = if kernel.width == self.narrow_width() {
            output
        } else {
            &pieces[self.member.rank]
        };
        self.exchange(self.scattered(&pieces, sums), Some(kernel))
            .await?;
        self.finish(output, sums, kernel).await
    }

    fn others(&self) -> impl Iterator<Item = usize> {
        schedule::others(self.member.rank, self.member.size())
    }

    /// Each piece goes to its rank, and every rank's piece for this one comes to `ours`.
    fn scattered(&self, pieces: &[Region], ours: &Region) -> Moves {
        Moves {
            sends: self
                .others()
                .map(|to| (vec![to], pieces[to].clone()))
                .collect(),
            receives: self.others().map(|from| (from, ours.clone())).collect(),
            own: Some((pieces[self.member.rank].clone(), ours.clone())),
        }
    }

    pub async fn broadcast(&self, data: &Region, root: usize) -> Result<(), Error> {
        let (parent, children) = schedule::tree(self.member.rank, self.member.size(), root);
        let pass_on = async {
            if let Some(parent) = parent {
                self.receive(parent, FIRST_MOVE, data, None).await?;
            }
            self.send(&children, FIRST_MOVE, data).await
        };
        both(pass_on, self.agree(0)).await
    }

    pub async fn exchange(&self, mut moves: Moves, kernel: Option<Kernel>) -> Result<(), Error> {
        // An input that an output overlaps could be overwritten before it is read.
        let own_output = moves
            .own
            .as_ref()
            .filter(|(from, to)| from.as_ptr() != to.as_ptr())
            .map(|(_, to)| to.clone());
        let is_overwritten = |input: &Region| {
            moves
                .receives
                .iter()
                .any(|(_, output)| overlap(input, output))
        };
        for (_, input) in &mut moves.sends {
            if is_overwritten(input)
                || own_output
                    .as_ref()
                    .is_some_and(|output| overlap(input, output))
            {
                *input = self.duplicate(input).await?;
            }
        }
        both(
            self.carry_out(&moves, FIRST_MOVE, kernel),
            self.agree(moves.balance(self.member.rank)),
        )
        .await
    }

    async fn carry_out(
        &self,
        moves: &Moves,
        step: u32,
        kernel: Option<Kernel>,
    ) -> Result<(), Error> {
        let sends: Vec<_> = moves
            .sends
            .iter()
            .map(|(to, region)| self.send(to, step, region))
            .collect();
        let receives = async {
            if let Some((input, output)) = &moves.own {
                self.local(payload::copy(output, input).await)?;
            }
            let all: Vec<_> = moves
                .receives
                .iter()
                .map(|(from, into)| self.receive(*from, step, into, kernel))
                .collect();
            if kernel.is_none() {
                return join_all(all).await.into_iter().collect();
            }
            // One after another, so that floats round alike in every run.
            for receive in all {
                receive.await?;
            }
            Ok(())
        };
        both(
            async { join_all(sends).await.into_iter().collect() },
            receives,
        )
        .await
    }
}
