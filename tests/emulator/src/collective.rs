//! NCCL's collectives between emulator processes on one machine, which exchange their data through rank 0.

use std::io::{self, Read, Write};
use std::ops::Range;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::{slice, thread};

use crate::device::DEVICE;
use crate::error::{Result, ensure, error};
use crate::memory::Memory;

/// Whether a collective has met the network failure of `scripts/emulate --network-failure`.
pub static HAS_NETWORK_FAILURE: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CollectiveKind {
    /// Of float32.
    Sum,
    Gather,
}

#[derive(Clone)]
pub struct Collective {
    pub kind: CollectiveKind,
    /// What all ranks must agree on: the function, the count and the type.
    pub signature: String,
    pub input: Range<u64>,
    pub output: Range<u64>,
    /// The input at the earliest time that the collective could have read it, if that is known.
    pub early_input: Option<Vec<u8>>,
}

pub struct Communicator {
    pub rank: usize,
    pub rank_count: usize,
    /// Rank 0 has one for each other rank, in order, and those have one for rank 0.
    connections: Vec<UnixStream>,
    collective_count: u64,
}

/// The address is abstract: no file and no port.
pub fn create_address(id: &[u8]) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(id.split(|&byte| byte == 0).next().unwrap_or(id))
}

fn write_message(mut connection: &UnixStream, bytes: &[u8]) -> io::Result<()> {
    connection.write_all(&[&bytes.len().to_le_bytes(), bytes].concat())
}

fn read_message(mut connection: &UnixStream) -> io::Result<Vec<u8>> {
    let mut length = [0; size_of::<usize>()];
    connection.read_exact(&mut length)?;
    let mut bytes = vec![0; usize::from_le_bytes(length)];
    connection.read_exact(&mut bytes).map(|()| bytes)
}

/// What NCCL does when a process on the same machine is missing.
fn wait_forever() -> ! {
    loop {
        thread::park();
    }
}

/// Returns the bytes of a range of device memory.
pub fn read_range(memory: &Memory, range: &Range<u64>) -> Result<Vec<u8>> {
    let (_, pointer) = memory.translate(range.start, range.end - range.start)?;
    // SAFETY: `translate` has checked the range.
    Ok(unsafe { slice::from_raw_parts(pointer, (range.end - range.start) as usize) }.to_vec())
}

impl Communicator {
    /// Waits for every rank. Rank 0 must be the process that created the id, and passes its `listener`.
    pub fn connect(
        id: &[u8],
        listener: Option<UnixListener>,
        rank: usize,
        rank_count: usize,
        gpu: &str,
    ) -> Result<Self> {
        ensure!(listener.is_some() == (rank == 0), NotSupported, "only an id that rank 0 has created is emulated");
        let connect = || -> io::Result<Vec<UnixStream>> {
            let Some(listener) = listener else {
                let connection = UnixStream::connect_addr(&create_address(id)?)?;
                return write_message(&connection, &rank.to_le_bytes()).map(|()| vec![connection]);
            };
            let mut connections = Vec::new();
            for connection in listener.incoming().take(rank_count - 1) {
                let connection = connection?;
                connections.push((read_message(&connection)?, connection));
            }
            connections.sort_by_key(|(rank, _)| Vec::from_iter(rank.iter().rev().copied()));
            Ok(connections.into_iter().map(|(_, connection)| connection).collect())
        };
        let connections = connect().map_err(|cause| error!(IllegalState, "cannot reach the id's process: {cause}"))?;
        let communicator = Self { rank, rank_count, connections, collective_count: 0 };
        communicator.check_agreement(&format!("a communicator of {rank_count} ranks"))?;
        let (ranks, gpus) = (communicator.exchange(&rank.to_le_bytes()), communicator.exchange(gpu.as_bytes()));
        for index in 0..rank_count {
            ensure!(ranks[index] == index.to_le_bytes(), IllegalState, "no process is rank {index}");
            ensure!(!gpus[..index].contains(&gpus[index]), IllegalState, "rank {index} has the GPU of an earlier rank");
        }
        Ok(communicator)
    }

    /// Returns every rank's `bytes`.
    fn exchange(&self, bytes: &[u8]) -> Vec<Vec<u8>> {
        let exchange = || -> io::Result<Vec<Vec<u8>>> {
            if self.rank > 0 {
                write_message(&self.connections[0], bytes)?;
                let count = read_message(&self.connections[0])?.len();
                return (0..count).map(|_| read_message(&self.connections[0])).collect();
            }
            let others = self.connections.iter().map(read_message);
            let messages: Vec<_> = [Ok(bytes.to_vec())].into_iter().chain(others).collect::<io::Result<_>>()?;
            for connection in &self.connections {
                write_message(connection, &vec![0; messages.len()])?;
                messages.iter().try_for_each(|message| write_message(connection, message))?;
            }
            Ok(messages)
        };
        exchange().unwrap_or_else(|_| wait_forever())
    }

    /// Where NCCL would hang or corrupt data, every rank fails.
    pub fn check_agreement(&self, signature: &str) -> Result {
        let signatures = self.exchange(signature.as_bytes());
        let Some(rank) = signatures.iter().position(|other| *other != signatures[0]) else { return Ok(()) };
        let ([first, other], index) =
            ([0, rank].map(|rank| String::from_utf8_lossy(&signatures[rank])), self.collective_count);
        Err(error!(
            IllegalState,
            "the ranks disagree after {index} collectives: rank 0 has {first}, rank {rank} has {other}"
        ))
    }

    pub fn run_collective(&mut self, collective: &Collective, memory: &Memory) -> Result {
        let Collective { kind, signature, input, output, early_input } = collective;
        if DEVICE.network_failure_index == Some(self.collective_count) {
            HAS_NETWORK_FAILURE.store(true, Ordering::Relaxed);
            wait_forever();
        }
        self.check_agreement(signature)?;
        self.collective_count += 1;
        let bytes = read_range(memory, input)?;
        let is_unchanged = early_input.as_ref().is_none_or(|early_bytes| *early_bytes == bytes);
        ensure!(
            is_unchanged,
            IllegalState,
            "another stream wrote the input of {signature} while it may have been running"
        );
        let parts = self.exchange(&bytes);
        let result = match kind {
            CollectiveKind::Gather => parts.concat(),
            CollectiveKind::Sum => {
                let get_sum =
                    |index| parts.iter().map(|part| f32::from_le_bytes(part.as_chunks().0[index])).sum::<f32>();
                (0..bytes.len() / 4).flat_map(|index: usize| get_sum(index).to_le_bytes()).collect()
            }
        };
        let (_, pointer) = memory.translate(output.start, result.len() as u64)?;
        // SAFETY: `translate` has checked the range.
        unsafe { pointer.copy_from(result.as_ptr(), result.len()) };
        Ok(())
    }
}
