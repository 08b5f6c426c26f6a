//! The `tracing` spans. The subscriber is global, so each test has its own process.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fmt::Debug;
use std::sync::Arc;

use arrow_array::{BooleanArray, Int64Array, UInt32Array};
use arrow_schema::DataType;
use parking_lot::Mutex;
use pinframe::WhenShort;
use pinframe::testing::{Call, Fault, Strict};
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber, debug_span};
use tracing_core::span::Current;

use crate::support::rig::standard;
use crate::support::samples::integers;
use crate::support::{FOR_EVER, KIB, MIB, eventually, rerun};

/// A span or an event.
#[derive(Clone, Debug)]
struct Entry {
    metadata: &'static Metadata<'static>,
    fields: HashMap<&'static str, String>,
    /// The names of the spans around it, outermost first.
    ancestors: Vec<&'static str>,
    handles: usize,
}

impl Visit for Entry {
    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.fields.insert(field.name(), format!("{value:?}").replace('"', ""));
    }
}

thread_local! {
    static ENTERED: RefCell<Vec<Id>> = const { RefCell::new(Vec::new()) };
}

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<Entry>>>);

impl Log {
    fn named(&self, name: &str) -> Vec<Entry> {
        self.0.lock().iter().filter(|entry| entry.metadata.name() == name).cloned().collect()
    }

    fn with<T>(&self, id: &Id, work: impl FnOnce(&mut Entry) -> T) -> T {
        work(&mut self.0.lock()[id.into_u64() as usize - 1])
    }

    fn add(&self, metadata: &'static Metadata<'static>, parent: Option<Id>) -> Id {
        let line = |parent: &mut Entry| [&parent.ancestors[..], &[parent.metadata.name()]].concat();
        let ancestors = parent.map_or_else(Vec::new, |parent| self.with(&parent, line));
        let handles = usize::from(metadata.is_span());
        let mut entries = self.0.lock();
        entries.push(Entry { metadata, fields: HashMap::new(), ancestors, handles });
        Id::from_u64(entries.len() as u64)
    }
}

fn innermost() -> Option<Id> {
    ENTERED.with_borrow(|entered| entered.last().cloned())
}

impl Subscriber for Log {
    fn current_span(&self) -> Current {
        let current = |id: Id| Current::new(id.clone(), self.with(&id, |entry| entry.metadata));
        innermost().map_or_else(Current::none, current)
    }
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn new_span(&self, span: &Attributes<'_>) -> Id {
        let parent = if span.is_contextual() { innermost() } else { span.parent().cloned() };
        let id = self.add(span.metadata(), parent);
        self.with(&id, |entry| span.record(entry));
        id
    }

    fn record(&self, span: &Id, values: &Record<'_>) {
        self.with(span, |entry| values.record(entry));
    }

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn event(&self, event: &Event<'_>) {
        self.with(&self.add(event.metadata(), innermost()), |entry| event.record(entry));
    }

    fn enter(&self, span: &Id) {
        ENTERED.with_borrow_mut(|entered| entered.push(span.clone()));
    }

    fn exit(&self, span: &Id) {
        assert_eq!(ENTERED.with_borrow_mut(Vec::pop).as_ref(), Some(span));
    }

    fn clone_span(&self, span: &Id) -> Id {
        self.with(span, |entry| entry.handles += 1);
        span.clone()
    }

    fn try_close(&self, span: Id) -> bool {
        self.with(&span, |entry| {
            entry.handles -= 1;
            entry.handles == 0
        })
    }
}

/// Also checks that every span closes.
fn with_log(test: &str, body: impl FnOnce(&Log)) {
    rerun::alone(test, || {
        let log = Log::default();
        tracing::subscriber::set_global_default(log.clone()).unwrap();
        body(&log);
        eventually("every span closes", || log.0.lock().iter().all(|entry| entry.handles == 0));
    });
}

#[test]
fn a_transfer_is_one_span_under_its_callers() {
    with_log("spans::a_transfer_is_one_span_under_its_callers", |log| {
        let device = standard().build().unwrap();
        let (small, large) = (integers(1, 4 * KIB), integers(1, 4 * MIB));
        for column in [&small, &large] {
            let resident = debug_span!("blocking").in_scope(|| device.upload(column)).unwrap();
            debug_span!("blocking").in_scope(|| device.download(&resident)).unwrap();
            debug_span!("future").in_scope(|| device.upload_async(column)).wait().unwrap();
            debug_span!("future").in_scope(|| device.download_async(&resident)).wait().unwrap();
        }
        for name in ["upload", "download"] {
            let spans = log.named(name);
            let found: Vec<_> = (spans.iter())
                .map(|span| (span.ancestors.join("/"), span.fields["bytes"].parse().unwrap()))
                .collect();
            let expected = [4 * KIB, 4 * MIB]
                .map(|bytes| ["blocking", "future"].map(|caller| (caller.to_string(), bytes)));
            assert_eq!(found, expected.concat(), "{name}");
            for Entry { metadata, fields, .. } in spans {
                assert_eq!((metadata.target(), *metadata.level()), ("pinframe", Level::DEBUG));
                assert_eq!(fields["device"], device.info().selector().to_string());
            }
        }
        assert!(log.named("pin").iter().any(|pin| pin.ancestors == ["blocking", "download"]));
    });
}

#[test]
fn each_operation_has_a_span_of_its_name() {
    with_log("spans::each_operation_has_a_span_of_its_name", |log| {
        let device = standard().build().unwrap();
        let numbers = device.upload(&Int64Array::from(vec![1, 2, 3])).unwrap();
        let mask = device.upload(&BooleanArray::from(vec![true, false, true])).unwrap();
        let rows = device.upload(&UInt32Array::from(vec![2, 0])).unwrap();
        debug_span!("caller").in_scope(|| {
            device.filter(&numbers, &mask).unwrap();
            device.filter_async(&numbers, &mask).wait().unwrap();
            device.take(&numbers, &rows).unwrap();
            device.take_async(&numbers, &rows).wait().unwrap();
            device.cast(&numbers, &DataType::Int8).unwrap();
            device.cast_async(&numbers, &DataType::Int8).wait().unwrap();
            let twice = [numbers.clone(), numbers.clone()];
            device.concat(&twice[..]).unwrap();
            device.concat_async(&twice[..]).wait().unwrap();
        });
        for name in ["filter", "take", "cast", "concat"] {
            let mut spans = log.named(name);
            spans.retain(|span| span.ancestors == ["caller"] && span.fields.contains_key("device"));
            assert_eq!(spans.len(), 2, "{:#?}", log.named(name));
        }
    });
}

#[test]
fn a_wait_for_memory_is_a_span_that_a_cancellation_closes() {
    with_log("spans::a_wait_for_memory_is_a_span_that_a_cancellation_closes", |log| {
        let device = standard().device_budget(4 * MIB).build().unwrap();
        let (device, column) =
            (device.when_short(WhenShort::WaitFor(FOR_EVER)), integers(1, 3 * MIB));
        let _hog = device.upload(&column).unwrap();
        assert!(log.named("wait_for_memory").is_empty());

        let waiter = device.upload_async(&column);
        eventually("it waits", || !log.named("wait_for_memory").is_empty());
        let wait = || log.named("wait_for_memory").pop().unwrap();
        assert_eq!(wait().ancestors, ["upload"]);
        assert!(wait().handles > 0);
        drop(waiter);
        eventually("the span closes", || wait().handles == 0);
    });
}

#[test]
fn a_lost_device_warns_once() {
    with_log("spans::a_lost_device_warns_once", |log| {
        let strict = Strict::new();
        let (device, column) = (standard().strict(&strict).build().unwrap(), integers(1, KIB));
        // Opening it may have warned that there is no GPU.
        let opened = log.0.lock().len();
        let is_warning = |entry: &&Entry| *entry.metadata.level() == Level::WARN;
        let warnings =
            || log.0.lock()[opened..].iter().filter(is_warning).cloned().collect::<Vec<_>>();
        device.upload(&column).unwrap();
        assert!(warnings().is_empty());

        strict.fail_every(Call::CopyToDevice, Fault::Fatal);
        for _ in 0..3 {
            device.upload(&column).unwrap_err();
        }
        let [warning] = &warnings()[..] else { panic!("{:#?}", warnings()) };
        assert_eq!(warning.metadata.target(), "pinframe");
    });
}
