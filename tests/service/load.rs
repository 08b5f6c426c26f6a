//! Many clients on tight budgets, some of which hang up.
//!
//! PINFRAME_SOAK_SECONDS and PINFRAME_SOAK_MAX_BYTES set how long and how large. It takes about
//! 13 times the largest size in host memory, and 3 times on the device.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{env, thread};

use arrow_array::{ArrayRef, Int64Array};
use arrow_buffer::{BooleanBuffer, Buffer, MutableBuffer, NullBuffer};
use arrow_ipc::writer::StreamEncoder;
use metrics_exporter_prometheus::PrometheusBuilder;
use pinframe::{Accountant, MemoryKind};
use rand::Rng;

use crate::support::client::{Answer, Client, Connection};
use crate::support::samples::{batch_of, schema_of};
use crate::support::seeds::{Random, first_seed, on_failure, seeded};
use crate::support::server::{Limits, Server, patient};
use crate::support::{HUNG, KIB, MIB, arrays, eventually, rig};

const CLIENTS: u64 = 64;
/// The room that tables have to start at different places of the noise.
const SLACK: usize = MIB;

fn setting(name: &str, default: usize) -> usize {
    let parse = |text: String| text.parse().unwrap_or_else(|_| panic!("{name} must be a number"));
    env::var(name).map_or(default, parse)
}

/// Bytes that repeat nowhere for a page, made at the speed of a copy. Every table is a window on
/// them, so that clients hold no data of their own.
fn noise(len: usize) -> Buffer {
    let block = arrays::noise(&mut seeded(first_seed()), 1_000_003);
    let mut bytes = MutableBuffer::with_capacity(len);
    while bytes.len() < len {
        bytes.extend_from_slice(&block[..block.len().min(len - bytes.len())]);
    }
    for (page, bytes) in bytes.chunks_exact_mut(4 * KIB).enumerate() {
        bytes[..8].copy_from_slice(&page.to_le_bytes());
    }
    bytes.into()
}

/// An IPC stream, in pieces, which the server must give back byte for byte.
struct Table(Vec<Buffer>);

impl Table {
    /// Up to four batches of nullable integers, whose size is log-uniform from 1 KiB.
    fn random(random: &mut Random, noise: &Buffer) -> Self {
        let doublings = (((noise.len() - SLACK) / KIB) as f64).log2();
        let bytes = (KIB as f64 * random.random_range(0.0..=doublings).exp2()) as usize;
        let batches = random.random_range(1..=4);
        // Whole bytes of validity leave no spare bits that could differ.
        let rows = bytes / batches / 64 * 8;
        let mut window = |len: usize| {
            noise.slice_with_length(random.random_range(0..(noise.len() - len) / 8) * 8, len)
        };
        let mut encoder =
            StreamEncoder::try_new(&schema_of([arrow_schema::DataType::Int64])).unwrap();
        let mut pieces = Vec::new();
        for _ in 0..batches {
            let nulls = NullBuffer::new(BooleanBuffer::new(window(rows / 8), 0, rows));
            let column: ArrayRef = Arc::new(Int64Array::new(window(rows * 8).into(), Some(nulls)));
            pieces.extend(encoder.encode(&batch_of([column])).unwrap());
        }
        pieces.extend(encoder.finish().unwrap());
        Self(pieces)
    }

    fn len(&self) -> usize {
        self.0.iter().map(Buffer::len).sum()
    }

    /// The first `len` bytes, at most 1 MiB at a time.
    fn start(&self, mut len: usize) -> impl Iterator<Item = &[u8]> {
        self.0.iter().flat_map(move |piece| {
            let wanted = len.min(piece.len());
            len -= wanted;
            piece[..wanted].chunks(MIB)
        })
    }
}

#[derive(Default)]
struct Tally {
    round_trips: AtomicUsize,
    hang_ups: AtomicUsize,
    busy: AtomicUsize,
    bytes_sent: AtomicUsize,
    bytes_checked: AtomicUsize,
    largest: AtomicUsize,
}

/// One client, with two names of its own.
struct Visitor<'a> {
    client: Client,
    name: String,
    random: Random,
    tally: &'a Tally,
}

/// A PUT that was sent whole and then abandoned may still be stored, at any time.
fn abandoned(name: &str) -> String {
    format!("{name}-abandoned")
}

fn delete_if_there(client: Client, name: &str) {
    assert!(matches!(client.delete(name).status, 204 | 404));
}

impl Visitor<'_> {
    fn visit(&mut self, table: &Table) {
        delete_if_there(self.client, &abandoned(&self.name));
        let part = self.random.random_range(0..table.len());
        // Four of the forty ways hang up.
        let way = self.random.random_range(0..40);
        let (name, sent) = match way {
            0 => (self.name.clone(), part),
            1 => (abandoned(&self.name), table.len()),
            _ => (self.name.clone(), table.len()),
        };
        let mut connection = match self.client.begin_put(&name, table.len()) {
            Ok(connection) => connection,
            Err(refusal) => return self.note_busy(refusal),
        };
        table.start(sent).for_each(|bytes| connection.send(bytes));
        self.tally.bytes_sent.fetch_add(sent, Relaxed);
        if way < 2 {
            return self.hang_up(connection);
        }
        match connection.answer() {
            answer if answer.status == 201 => {}
            refusal => return self.note_busy(refusal),
        }

        match way {
            2 => self.hang_up(self.client.begin_get(&name)),
            3 => self.hang_up(self.fetch(table, part)),
            _ => {
                self.fetch(table, table.len());
                self.tally.round_trips.fetch_add(1, Relaxed);
                self.tally.largest.fetch_max(table.len(), Relaxed);
            }
        }
        self.client.delete(&name).assert(204);
    }

    /// Asks until the table comes, and checks its first `len` bytes.
    fn fetch(&self, table: &Table, len: usize) -> Connection {
        let give_up = Instant::now() + HUNG;
        let (mut connection, head) = loop {
            let mut connection = self.client.begin_get(&self.name);
            match connection.head() {
                head if head.status == 200 => break (connection, head),
                head => self.note_busy(connection.rest_of(head)),
            }
            assert!(Instant::now() < give_up, "a table of {} bytes starves", table.len());
        };
        assert_eq!(head.length(), table.len());
        let (mut received, mut at) = (vec![0; len.min(MIB)], 0);
        for expected in table.start(len) {
            let received = &mut received[..expected.len()];
            connection.receive(received);
            assert!(received == expected, "a wrong byte after {at} of {}", table.len());
            at += expected.len();
        }
        self.tally.bytes_checked.fetch_add(at, Relaxed);
        connection
    }

    /// The pause is often within the transfer, whatever its size.
    fn hang_up(&mut self, connection: Connection) {
        thread::sleep(Duration::from_micros(1 << self.random.random_range(4..16)));
        drop(connection);
        self.tally.hang_ups.fetch_add(1, Relaxed);
    }

    fn note_busy(&self, refusal: Answer) {
        refusal.assert_refusal(503, "memory");
        self.tally.busy.fetch_add(1, Relaxed);
    }
}

/// Counts the device's memory and the host's apart from the library's own statistics.
#[derive(Default)]
struct Books {
    now: [AtomicUsize; 2],
    peak: [AtomicUsize; 2],
}

impl Accountant for Books {
    fn try_grow(&self, memory: MemoryKind, bytes: usize) -> bool {
        let kind = usize::from(memory != MemoryKind::Device);
        self.peak[kind].fetch_max(self.now[kind].fetch_add(bytes, Relaxed) + bytes, Relaxed);
        true
    }

    fn shrink(&self, memory: MemoryKind, bytes: usize) {
        self.now[usize::from(memory != MemoryKind::Device)].fetch_sub(bytes, Relaxed);
    }
}

#[test]
fn every_answer_is_right_and_the_memory_comes_back() {
    let seconds = setting("PINFRAME_SOAK_SECONDS", 3);
    let max_bytes = setting("PINFRAME_SOAK_MAX_BYTES", 4 * MIB).max(KIB);
    let _note = on_failure(format!("the seed was PINFRAME_TEST_SEED={}", first_seed()));
    let noise = noise(max_bytes + SLACK);

    let (ring, room) = ((max_bytes / 8).max(MIB), 3 * max_bytes.max(2 * MIB));
    let books = Arc::new(Books::default());
    let builder = rig::defaults().staging_bytes(ring).accountant(books.clone());
    let builder =
        builder.device_budget(room).host_budget(ring + room).pinned_budget(ring + room / 2);
    let device = builder.build().unwrap();
    let start = device.statistics();

    let max_body = max_bytes + max_bytes / 64 + 8 * KIB;
    let patience = Duration::from_secs(2);
    let limits = Limits { max_body, body_memory: 8 * max_body, patience, ..patient() };
    let threads = thread::available_parallelism().unwrap().get().min(8);
    let metrics = PrometheusBuilder::new().build_recorder().handle();
    let server = Server::start_with(&device, limits, metrics, threads);

    let (client, tally) = (server.client, &Tally::default());
    let end = Instant::now() + Duration::from_secs(seconds as u64);
    thread::scope(|scope| {
        for index in 0..CLIENTS {
            let random = seeded(first_seed().wrapping_mul(CLIENTS).wrapping_add(index));
            let mut visitor = Visitor { client, name: index.to_string(), random, tally };
            let noise = &noise;
            scope.spawn(move || {
                // However slow the machine, some visits hang up.
                for _ in (0..).take_while(|&visits| visits < 4 || Instant::now() < end) {
                    let table = Table::random(&mut visitor.random, noise);
                    visitor.visit(&table);
                }
            });
        }
    });

    eventually("the memory is back at its start", || {
        (0..CLIENTS).for_each(|index| delete_if_there(client, &abandoned(&index.to_string())));
        let now = device.statistics();
        let used = |of: &pinframe::Statistics| [of.device.used, of.pinned.used, of.host.used];
        used(&now) == used(&start)
            && (now.uploads.in_flight, now.downloads.in_flight, now.waiting_for_memory) == (0, 0, 0)
    });
    client.ask("GET", "/health").assert(200);
    server.stop();
    let end = device.statistics();
    drop(device);
    eventually("the books balance", || books.now.iter().all(|now| now.load(Relaxed) == 0));

    let [device_peak, host_peak] = books.peak.each_ref().map(|peak| peak.load(Relaxed));
    let Tally { round_trips, hang_ups, busy, bytes_sent, bytes_checked, largest } = tally;
    println!(
        "service load: {CLIENTS} clients, {seconds} s, {round_trips:?} round trips, {hang_ups:?} \
         hang-ups, {} transfers cancelled, {busy:?} told to retry; bytes: {bytes_sent:?} sent, \
         {bytes_checked:?} checked, largest table {largest:?}, device peak {device_peak} of {}, \
         pinned peak {} of {}, host peak {host_peak} of {}",
        end.uploads.cancellations + end.downloads.cancellations,
        end.device.budget,
        end.pinned.peak,
        end.pinned.budget,
        end.host.budget,
    );
    assert!(round_trips.load(Relaxed) > 0 && hang_ups.load(Relaxed) > 0);
    assert!(device_peak <= room && host_peak <= ring + room);
    for usage in [end.device, end.pinned, end.host] {
        assert!(usage.peak <= usage.budget, "{usage:?}");
    }
}
