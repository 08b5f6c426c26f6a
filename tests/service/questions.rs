//! Filters, totals and top rows, of tables at rest and of tables that grow.

use std::sync::Arc;
use std::thread;

use arrow_array::types::Int8Type;
use arrow_array::{ArrayRef, BooleanArray, DictionaryArray, Int64Array, RecordBatch, StringArray};

use crate::support::client::Client;
use crate::support::ipc::{self, ids_in, numbered};
use crate::support::rig::standard;
use crate::support::server::{patient, with_server};

/// Runs `test` against six flights, which came in two appends.
fn with_flights(test: impl FnOnce(Client)) {
    let delays = [Some(75), None, Some(-4), Some(61), Some(75), Some(60)];
    let carriers = ["UA", "9E", "9", "UA", "9", "9E"];
    let columns: [(&str, ArrayRef); 5] = [
        ("id", Arc::new(Int64Array::from_iter_values(0..6))),
        ("delay", Arc::new(Int64Array::from_iter(delays))),
        ("dest", Arc::new(StringArray::from(vec!["LAX", "SFO", "LAX", "São Paulo", "60", "LAX"]))),
        ("carrier", Arc::new(DictionaryArray::<Int8Type>::from_iter(carriers))),
        ("is full", Arc::new(BooleanArray::from(vec![true, false, false, true, false, false]))),
    ];
    let flights = RecordBatch::try_from_iter(columns).unwrap();
    with_server(standard(), patient(), |client, _, _| {
        client.post("t", &ipc::stream(&[flights.slice(0, 4)])).assert(201);
        client.post("t", &ipc::stream(&[flights.slice(4, 2)])).assert(204);
        test(client);
    });
}

#[track_caller]
fn ids(client: Client, question: &str) -> Vec<i64> {
    ids_in(&client.get(&format!("t/{question}")).assert(200).body)
}

#[track_caller]
fn totals(client: Client, parameters: &str) -> String {
    client.get(&format!("t/totals?{parameters}")).assert(200).text()
}

#[test]
fn rows_meet_their_condition() {
    let cases: [(&str, &[i64]); 11] = [
        ("", &[0, 1, 2, 3, 4, 5]),
        ("where=delay&above=60", &[0, 3, 4]),
        ("where=delay&below=60.5", &[2, 5]),
        ("where=delay&above=-4&below=75", &[3, 5]),
        ("where=delay&equals=75", &[0, 4]),
        ("where=delay&above=1000", &[]),
        ("where=dest&equals=S%C3%A3o+Paulo", &[3]),
        ("where=dest&equals=60", &[4]),
        ("where=dest&above=LAX", &[1, 3]),
        ("where=carrier&equals=9", &[2, 4]),
        ("where=is%20full&equals=true", &[0, 3]),
    ];
    with_flights(|client| {
        for (condition, expected) in cases {
            assert_eq!(ids(client, &format!("rows?{condition}")), expected, "{condition}");
        }
    });
}

#[test]
fn totals_leave_out_nulls() {
    with_flights(|client| {
        assert_eq!(totals(client, "of=delay"), "count 5\nsum 267\nmin -4\nmax 75\nmean 53.4\n");
        let of_one_carrier = totals(client, "of=id&where=carrier&equals=UA");
        assert_eq!(of_one_carrier, "count 2\nsum 3\nmin 0\nmax 3\nmean 1.5\n");
        let none = totals(client, "of=delay&where=id&above=5");
        assert_eq!(none, "count 0\nsum 0\nmin null\nmax null\nmean null\n");
    });
}

#[test]
fn top_rows_come_in_order_with_nulls_last() {
    with_flights(|client| {
        assert_eq!(ids(client, "top?by=delay&k=3"), [0, 4, 3]);
        assert_eq!(ids(client, &format!("top?by=delay&k={}", usize::MAX)), [0, 4, 3, 5, 2, 1]);
        assert_eq!(ids(client, "top?by=delay&k=2&where=dest&equals=LAX"), [0, 5]);
        assert!(ids(client, "top?by=delay&k=0").is_empty());
        assert!(ids(client, "top?by=delay&k=2&where=dest&equals=JFK").is_empty());
    });
}

#[test]
fn a_table_without_rows_has_answers() {
    with_server(standard(), patient(), |client, _, _| {
        client.put("t", &numbered(0..0)).assert(201);
        assert!(ids(client, "rows?where=id&above=0").is_empty());
        assert!(ids(client, "top?by=id&k=3").is_empty());
        assert!(totals(client, "of=id").starts_with("count 0\nsum 0\n"));
    });
}

#[test]
fn a_wrong_question_is_refused_with_its_reason() {
    let cases = [
        ("rows?wher=delay&above=60", r#""wher" is unknown"#),
        ("rows?above=60", r#""where" is missing"#),
        ("rows?where=delay", "needs"),
        ("rows?where=delay&above=1&above=2", "repeated"),
        ("rows?where=speed&above=60", "speed"),
        ("rows?where=delay&above=soon", "delay"),
        ("totals", r#""of" is missing"#),
        ("totals?of=speed", "speed"),
        ("totals?of=dest", "dest"),
        ("totals?of=delay&k=1", "unknown"),
        ("top?k=1", r#""by" is missing"#),
        ("top?by=delay", r#""k" is missing"#),
        ("top?by=delay&k=few", "number of rows"),
        ("top?by=speed&k=1", "speed"),
    ];
    with_flights(|client| {
        for (question, reason) in cases {
            client.get(&format!("t/{question}")).assert_refusal(400, reason);
        }
        client.get("t?where=delay&above=60").assert_refusal(400, "unknown");
        client.get("other/rows").assert_refusal(404, "no table");
    });
}

#[test]
fn each_answer_is_about_whole_appends_while_another_client_appends() {
    const ROWS: i64 = 10;
    const APPENDS: i64 = 200;
    with_server(standard(), patient(), |client, _, _| {
        client.post("t", &numbered(0..ROWS)).assert(201);
        let mut seen = ROWS;
        let mut check_rows = |rows: i64| {
            assert!(rows >= seen && rows % ROWS == 0, "{rows} rows after {seen}");
            seen = rows;
        };
        thread::scope(|scope| {
            let writer = scope.spawn(|| {
                for start in (1..APPENDS).map(|index| index * ROWS) {
                    client.post("t", &numbered(start..start + ROWS)).assert(204);
                }
            });
            let mut is_last_round = false;
            while !is_last_round {
                is_last_round = writer.is_finished();
                let text = totals(client, "of=id");
                let rows: i64 = text.split_whitespace().nth(1).unwrap().parse().unwrap();
                let (last, sum) = (rows - 1, rows * (rows - 1) / 2);
                assert!(text.contains(&format!("sum {sum}\nmin 0\nmax {last}\n")), "{text}");
                check_rows(rows);

                let kept = ids(client, "rows?where=id&above=4");
                let rows = kept.len() as i64 + 5;
                assert_eq!(kept, Vec::from_iter(5..rows));
                check_rows(rows);

                let top = ids(client, "top?by=id&k=3");
                assert_eq!(top, [top[0], top[0] - 1, top[0] - 2]);
                check_rows(top[0] + 1);
            }
        });
        assert_eq!(seen, APPENDS * ROWS);
    });
}
