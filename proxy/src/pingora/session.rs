//! This is the client as Pingora sees it: a request that is already parsed, whose body and response
//! go through the exchange's channel.

use std::future::{pending, poll_fn};
use std::task::Poll;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::Stream;
use http::HeaderMap;
use pingora::http::{RequestHeader, ResponseHeader};
use pingora::protocols::Digest;
use pingora::protocols::http::HttpTask;
use pingora::protocols::http::custom::CustomMessageWrite;
use pingora::protocols::http::custom::server::Session;
use pingora::protocols::http::v1::common::is_upgrade_req;
use pingora::protocols::l4::socket::SocketAddr;
use pingora::{Error, ErrorType, Result};

use super::channel::SharedChannel;
use super::heads;
use crate::message::{BadResponse, Fields, Piece};

type MessageReader = Box<dyn Stream<Item = Result<Bytes>> + Unpin + Send + Sync>;

pub struct ChannelSession {
    header: RequestHeader,
    is_body_empty: bool,
    is_body_done: bool,
    channel: SharedChannel,
}

impl ChannelSession {
    pub fn new(header: RequestHeader, is_body_empty: bool, channel: SharedChannel) -> Self {
        Self { header, is_body_empty, is_body_done: is_body_empty, channel }
    }

    /// Hands a part of the response to the exchange, and says whether the response has ended.
    fn deliver(&self, task: HttpTask) -> Result<bool> {
        let mut channel = self.channel.lock();
        let piece = match task {
            _ if channel.has_response_ended => return Ok(true),
            HttpTask::Header(header, has_ended) => {
                let head = heads::response(&header)
                    .map_err(|BadResponse(cause)| Error::new(ErrorType::Custom(cause)))?;
                let has_ended = has_ended && !head.status.is_informational();
                channel.heads.push_back(head);
                Piece::new(Bytes::new(), has_ended)
            }
            HttpTask::Body(data, is_last) | HttpTask::UpgradedBody(data, is_last) => {
                Piece::new(data.unwrap_or_default(), is_last)
            }
            HttpTask::Trailer(trailers) => {
                Piece::last(Bytes::new(), trailers.map(|trailers| Fields::from(&*trailers)))
            }
            HttpTask::Done => Piece::last(Bytes::new(), None),
            HttpTask::Failed(error) => return Err(error),
        };
        channel.has_response_ended = piece.is_last;
        if piece.is_last || !piece.data.is_empty() {
            channel.pieces.push_back(piece);
        }
        Ok(channel.has_response_ended)
    }
}

#[async_trait]
impl Session for ChannelSession {
    fn req_header(&self) -> &RequestHeader {
        &self.header
    }

    fn req_header_mut(&mut self) -> &mut RequestHeader {
        &mut self.header
    }

    fn is_upgrade_req(&self) -> bool {
        is_upgrade_req(&self.header)
    }

    fn is_body_empty(&mut self) -> bool {
        self.is_body_empty
    }

    fn is_body_done(&mut self) -> bool {
        self.is_body_done
    }

    /// An empty last piece is given as no piece, or Pingora would write the last chunk twice.
    async fn read_body_bytes(&mut self) -> Result<Option<Bytes>> {
        let piece = poll_fn(|cx| {
            let Some(piece) = self.channel.lock().request_piece.take() else {
                return Poll::Pending;
            };
            // The upload may have been waiting for this, and have had its turn already.
            cx.waker().wake_by_ref();
            Poll::Ready(piece)
        });
        let Piece { data, is_last, .. } = piece.await;
        self.is_body_done = is_last;
        Ok(Some(data).filter(|data| !data.is_empty()))
    }

    /// The exchange watches for the client to leave, so idling never ends.
    async fn read_body_or_idle(&mut self, no_body_expected: bool) -> Result<Option<Bytes>> {
        if no_body_expected || self.is_body_done {
            pending().await
        } else {
            self.read_body_bytes().await
        }
    }

    /// Pingora reads nothing of the request while this waits. So it waits only where the socket
    /// cannot hold the instance back instead.
    async fn response_duplex_vec(&mut self, tasks: Vec<HttpTask>) -> Result<bool> {
        let mut has_ended = false;
        for task in tasks {
            has_ended = self.deliver(task)?;
        }
        poll_fn(|_| {
            let channel = self.channel.lock();
            let must_wait = channel.connection.is_none() && channel.has_untaken_response();
            if must_wait && !has_ended { Poll::Pending } else { Poll::Ready(Ok(has_ended)) }
        })
        .await
    }

    // `ProxyHttp` forwards a response only through the method above. The other ways to write are
    // for its own error pages, which the hooks never ask for.

    async fn write_response_header(&mut self, _: Box<ResponseHeader>, _: bool) -> Result<()> {
        Error::err(ErrorType::InternalError)
    }

    async fn write_response_header_ref(&mut self, _: &ResponseHeader, _: bool) -> Result<()> {
        Error::err(ErrorType::InternalError)
    }

    async fn write_body(&mut self, _: Bytes, _: bool) -> Result<()> {
        Error::err(ErrorType::InternalError)
    }

    async fn write_trailers(&mut self, _: HeaderMap) -> Result<()> {
        Error::err(ErrorType::InternalError)
    }

    // The rest concern deadlines, retries, logs and the client's connection, which are the exchange's.

    async fn drain_request_body(&mut self) -> Result<()> {
        Ok(())
    }

    async fn finish(&mut self) -> Result<()> {
        Ok(())
    }

    async fn shutdown(&mut self, _: u32, _: &str) {}

    fn set_read_timeout(&mut self, _: Option<Duration>) {}

    fn get_read_timeout(&self) -> Option<Duration> {
        None
    }

    fn set_write_timeout(&mut self, _: Option<Duration>) {}

    fn get_write_timeout(&self) -> Option<Duration> {
        None
    }

    fn set_total_drain_timeout(&mut self, _: Option<Duration>) {}

    fn get_total_drain_timeout(&self) -> Option<Duration> {
        None
    }

    fn request_summary(&self) -> String {
        String::new()
    }

    fn response_written(&self) -> Option<&ResponseHeader> {
        None
    }

    fn body_bytes_sent(&self) -> usize {
        0
    }

    fn body_bytes_read(&self) -> usize {
        0
    }

    fn digest(&self) -> Option<&Digest> {
        None
    }

    fn digest_mut(&mut self) -> Option<&mut Digest> {
        None
    }

    fn client_addr(&self) -> Option<&SocketAddr> {
        None
    }

    fn server_addr(&self) -> Option<&SocketAddr> {
        None
    }

    fn pseudo_raw_h1_request_header(&self) -> Bytes {
        Bytes::new()
    }

    fn enable_retry_buffering(&mut self) {}

    fn retry_buffer_truncated(&self) -> bool {
        true
    }

    fn get_retry_buffer(&self) -> Option<Bytes> {
        None
    }

    async fn finish_custom(&mut self) -> Result<()> {
        Ok(())
    }

    fn take_custom_message_reader(&mut self) -> Option<MessageReader> {
        None
    }

    fn restore_custom_message_reader(&mut self, _: MessageReader) -> Result<()> {
        Ok(())
    }

    fn take_custom_message_writer(&mut self) -> Option<Box<dyn CustomMessageWrite>> {
        None
    }

    fn restore_custom_message_writer(&mut self, _: Box<dyn CustomMessageWrite>) -> Result<()> {
        Ok(())
    }
}
