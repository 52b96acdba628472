//! This is one attempt to deliver a request: both pumps, the deadlines, and how it ends.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::time::Sleep;

use super::download::{Download, DownloadStatus};
use super::upload::{Upload, UploadStatus};
use super::{Failure, Upstream};
use crate::clock;
use crate::downstream::{Downstream, Phase};
use crate::message::RequestHead;
use crate::policy::RequestContext;
use crate::policy::deadlines::ExchangeDeadlines;
use crate::policy::memory::DELIVERY_BYTES;
use crate::transport::Wire;

pub struct Exchange<'a, Client> {
    context: &'a mut RequestContext,
    request: &'a RequestHead,
    client: &'a mut Client,
    upload: &'a mut Upload,
    download: Download,
    deadlines: ExchangeDeadlines,
    timer: Pin<&'a mut Sleep>,
}

/// This says how the instance's part in an exchange has ended.
enum Ending {
    /// The instance has taken the whole request, and has given the whole response.
    Whole,
    /// The instance has given the whole response, and will not get the rest of the request.
    AnsweredEarly,
    Upgraded,
}

impl<'a, Client: Downstream> Exchange<'a, Client> {
    /// The request's timeout runs from here.
    pub fn new(
        context: &'a mut RequestContext,
        request: &'a RequestHead,
        client: &'a mut Client,
        upload: &'a mut Upload,
        timer: Pin<&'a mut Sleep>,
    ) -> Self {
        let deadlines = ExchangeDeadlines::start(context, request);
        Self { context, request, client, upload, download: Download::default(), deadlines, timer }
    }

    /// Returns the connection to the instance if that has switched protocols.
    pub async fn run(&mut self, mut instance: impl Upstream) -> Result<Option<Box<Wire>>, Failure> {
        self.upload.begin(&mut instance);
        if self.upload.take_continue() {
            self.download.send_continue(self.client);
        }
        let ending = poll_fn(|cx| {
            let progress = self.poll_pumps(&mut instance, cx);
            self.within_deadlines(progress, cx)
        });
        let ending = ending.await?;
        let keeps_alive = instance.keeps_alive();
        match (ending, instance.into_wire()) {
            (Ending::Upgraded, Some(wire)) => return Ok(Some(Box::new(wire))),
            (Ending::Whole, wire) => {
                let connection = wire.filter(|_| keeps_alive).and_then(Wire::into_reusable);
                if let Some((slot, connection)) = self.context.slot().zip(connection) {
                    slot.keep_connection(connection);
                }
            }
            _ => self.client.discard_body(),
        }
        self.deliver_end().await.map(|()| None)
    }

    fn poll_pumps(
        &mut self,
        instance: &mut impl Upstream,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Ending, Failure>> {
        let Self { context, request, client, deadlines, .. } = self;
        let mut upload = self.upload.poll(context, deadlines, *client, instance, cx)?;
        let download = self.download.poll(context, request, *client, instance, cx)?;
        if context.has_stream_permit() {
            deadlines.lift();
        } else if std::mem::take(&mut self.download.has_moved) {
            deadlines.note_response_progress();
        }
        if client.has_responded() {
            self.upload.commit();
        }
        if download == DownloadStatus::Complete {
            // Reading the response may have let the engine finish, or fail, writing the request.
            upload = self.upload.poll(context, deadlines, *client, instance, cx)?;
        }
        match (download, upload) {
            (DownloadStatus::Upgraded, UploadStatus::Sent | UploadStatus::Abandoned) => {
                return Poll::Ready(Ok(Ending::Upgraded));
            }
            (DownloadStatus::Complete, UploadStatus::Sent) => {
                return Poll::Ready(Ok(Ending::Whole));
            }
            (DownloadStatus::Complete, _) => {
                let goes_on = upload != UploadStatus::Abandoned
                    && self.download.wants_rest_of_request
                    && instance.poll_closed(cx).is_pending();
                if !goes_on {
                    return Poll::Ready(Ok(Ending::AnsweredEarly));
                }
                let _ = client.poll_flush(cx)?;
            }
            // Reading from the client, or writing to it, would show by itself that it has left.
            (DownloadStatus::AwaitingClient, _) | (_, UploadStatus::AwaitingClient) => {}
            _ => {
                if client.poll_disconnect(cx, Phase::Forwarded).is_ready() {
                    return Poll::Ready(Err(Failure::ClientLeft));
                }
            }
        }
        Poll::Pending
    }

    /// Flushes the response's last piece.
    ///
    /// The request is settled first, if the budget for deliveries can count those bytes in its place.
    /// Otherwise it keeps its permit until they have gone.
    async fn deliver_end(&mut self) -> Result<(), Failure> {
        self.deadlines.note_body_progress();
        poll_fn(|cx| {
            let progress = self.client.poll_room(cx).map_err(Failure::from);
            self.within_deadlines(progress, cx)
        })
        .await?;
        let deliveries = &self.context.gateway.memory.deliveries;
        let mut _reservation = None;
        if let Some(reserved) = deliveries.reserve(DELIVERY_BYTES + self.download.queued_bytes) {
            self.context.settle();
            _reservation = self.client.hand_over(reserved)?;
        }
        poll_fn(|cx| {
            let progress = self.client.poll_flush(cx).map_err(Failure::from);
            self.within_deadlines(progress, cx)
        })
        .await
    }

    /// Turns a wait into a refusal once a deadline has passed.
    fn within_deadlines<T>(
        &mut self,
        progress: Poll<Result<T, Failure>>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<T, Failure>> {
        if progress.is_pending()
            && let Some((deadline, refusal)) = self.deadlines.wait()
        {
            return clock::poll_until(self.timer.as_mut(), deadline, cx)
                .map(|()| Err(refusal.into()));
        }
        progress
    }
}
