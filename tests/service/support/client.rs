//! Enough of HTTP/1.1 to make a request step by step, and to hang up after any step.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};

use super::HUNG;

#[derive(Debug)]
pub(crate) struct Answer {
    pub(crate) status: u16,
    /// By their names in lower case.
    pub(crate) headers: HashMap<String, String>,
    pub(crate) body: Vec<u8>,
}

impl Answer {
    pub(crate) fn length(&self) -> usize {
        self.headers.get("content-length").map_or(0, |length| length.parse().unwrap())
    }

    pub(crate) fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    #[track_caller]
    pub(crate) fn assert(self, status: u16) -> Self {
        assert_eq!(self.status, status, "{:.300}", self.text());
        assert_eq!(self.headers.contains_key("retry-after"), status == 503, "Retry-After");
        self
    }

    #[track_caller]
    pub(crate) fn assert_refusal(self, status: u16, reason: &str) {
        let text = self.assert(status).text();
        assert!(text.contains(reason), "{text:?} lacks {reason:?}");
    }
}

/// Dropping it hangs up.
pub(crate) struct Connection(BufReader<TcpStream>);

impl Connection {
    pub(crate) fn send(&mut self, bytes: &[u8]) {
        self.0.get_mut().write_all(bytes).expect("the server reads");
    }

    pub(crate) fn receive(&mut self, bytes: &mut [u8]) {
        self.0.read_exact(bytes).expect("the server writes");
    }

    /// An answer whose body is still to be received.
    pub(crate) fn head(&mut self) -> Answer {
        let mut lines = (&mut self.0).lines().map(|line| line.expect("the server answers"));
        let first = lines.next().expect("the server hung up");
        let status = first.split(' ').nth(1).unwrap().parse().unwrap();
        let headers = lines.take_while(|line| !line.is_empty()).map(|line| {
            let (name, value) = line.split_once(": ").unwrap();
            (name.to_lowercase(), value.to_string())
        });
        Answer { status, headers: headers.collect(), body: Vec::new() }
    }

    pub(crate) fn rest_of(&mut self, head: Answer) -> Answer {
        let mut body = vec![0; head.length()];
        self.receive(&mut body);
        Answer { body, ..head }
    }

    pub(crate) fn answer(mut self) -> Answer {
        let head = self.head();
        self.rest_of(head)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Client(pub(crate) SocketAddr);

impl Client {
    /// Sends a request's head. Each of `headers` ends in CRLF.
    pub(crate) fn begin(self, method: &str, path: &str, headers: &str) -> Connection {
        let socket = TcpStream::connect(self.0).expect("the server listens");
        socket.set_nodelay(true).unwrap();
        socket.set_read_timeout(Some(HUNG)).unwrap();
        socket.set_write_timeout(Some(HUNG)).unwrap();
        let mut connection = Connection(BufReader::new(socket));
        let head = format!("{method} {path} HTTP/1.1\r\nHost: {}\r\n{headers}\r\n", self.0);
        connection.send(head.as_bytes());
        connection
    }

    pub(crate) fn ask(self, method: &str, path: &str) -> Answer {
        self.begin(method, path, "").answer()
    }

    /// Waits until the server asks for the body, as curl does, or else gives its refusal.
    pub(crate) fn begin_put(self, name: &str, length: usize) -> Result<Connection, Answer> {
        self.begin_body("PUT", name, length)
    }

    fn begin_body(self, method: &str, name: &str, length: usize) -> Result<Connection, Answer> {
        let headers = format!("Content-Length: {length}\r\nExpect: 100-continue\r\n");
        let mut connection = self.begin(method, &format!("/tables/{name}"), &headers);
        let head = connection.head();
        if head.status == 100 { Ok(connection) } else { Err(connection.rest_of(head)) }
    }

    /// A whole PUT, whose answer is still to come.
    pub(crate) fn send_put(self, name: &str, body: &[u8]) -> Result<Connection, Answer> {
        let mut connection = self.begin_put(name, body.len())?;
        connection.send(body);
        Ok(connection)
    }

    pub(crate) fn put(self, name: &str, body: &[u8]) -> Answer {
        self.send_put(name, body).map_or_else(|refusal| refusal, Connection::answer)
    }

    pub(crate) fn post(self, name: &str, body: &[u8]) -> Answer {
        match self.begin_body("POST", name, body.len()) {
            Ok(mut connection) => {
                connection.send(body);
                connection.answer()
            }
            Err(refusal) => refusal,
        }
    }

    pub(crate) fn begin_get(self, name: &str) -> Connection {
        self.begin("GET", &format!("/tables/{name}"), "")
    }

    pub(crate) fn get(self, name: &str) -> Answer {
        self.begin_get(name).answer()
    }

    pub(crate) fn delete(self, name: &str) -> Answer {
        self.ask("DELETE", &format!("/tables/{name}"))
    }
}
