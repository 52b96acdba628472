//! This is the pump for a response.

use std::task::{Context, Poll};

use http::StatusCode;

use super::transfer::{Transfer, poll_transfer};
use super::{Failure, Upstream, UpstreamError};
use crate::downstream::Downstream;
use crate::message::{BadResponse, RequestHead, ResponseHead};
use crate::policy::{RequestContext, headers, streams};
use crate::transport::ReadError;

#[derive(Default)]
pub struct Download {
    stage: Stage,
    needs_flush: bool,
    /// Something has come from the instance since this was last cleared.
    pub has_moved: bool,
    /// The response is one after which the rest of the request is still to be delivered.
    pub wants_rest_of_request: bool,
    /// About this many bytes were last queued for the client.
    pub queued_bytes: usize,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Stage {
    #[default]
    Head,
    Body,
    Complete,
    Upgraded,
}

#[derive(Clone, Copy, PartialEq)]
pub enum DownloadStatus {
    AwaitingInstance,
    AwaitingClient,
    /// The instance has said all that it will. The last piece is queued for the client, not flushed.
    Complete,
    /// The client has been sent a 101.
    Upgraded,
}

impl Download {
    /// The gateway says this itself, because a program that speaks HTTP/1.0 never would.
    pub fn send_continue(&mut self, client: &mut impl Downstream) {
        client.write_head(&ResponseHead::of_status(StatusCode::CONTINUE));
        self.needs_flush = true;
    }

    pub fn poll(
        &mut self,
        context: &mut RequestContext,
        request: &RequestHead,
        client: &mut impl Downstream,
        instance: &mut impl Upstream,
        cx: &mut Context<'_>,
    ) -> Result<DownloadStatus, Failure> {
        while self.stage != Stage::Complete {
            if self.needs_flush && client.poll_flush(cx)?.is_pending() {
                return Ok(DownloadStatus::AwaitingClient);
            }
            self.needs_flush = false;
            match self.stage {
                Stage::Head => {
                    let Poll::Ready(head) = instance.poll_head(cx) else {
                        return Ok(DownloadStatus::AwaitingInstance);
                    };
                    let mut head = head.map_err(|error| head_failure(error, context))?;
                    headers::rewrite_response(&mut head, request, context)
                        .map_err(|BadResponse(cause)| context.upstream_failed(cause))?;
                    self.on_head(&head, request, context, client, instance, cx)?;
                }
                Stage::Body => {
                    let Poll::Ready(transfer) = poll_transfer(instance, client, cx) else {
                        return Ok(DownloadStatus::AwaitingInstance);
                    };
                    let transfer = transfer.map_err(|error| body_failure(error, context))?;
                    self.queued_bytes = 0;
                    self.on_transfer(transfer, context, client);
                }
                Stage::Upgraded => return Ok(DownloadStatus::Upgraded),
                Stage::Complete => {}
            }
            self.needs_flush = true;
            self.has_moved = true;
        }
        Ok(DownloadStatus::Complete)
    }

    fn on_head(
        &mut self,
        head: &ResponseHead,
        request: &RequestHead,
        context: &mut RequestContext,
        client: &mut impl Downstream,
        instance: &mut impl Upstream,
        cx: &mut Context<'_>,
    ) -> Result<(), Failure> {
        if head.is_interim() {
            client.write_head(head);
            return Ok(());
        }
        // What has come of the body leaves with the head, and if it is wrong the client can still be told.
        let mut first_piece = Poll::Pending;
        if head.status == StatusCode::SWITCHING_PROTOCOLS {
            self.stage = Stage::Upgraded;
        } else {
            self.stage = Stage::Body;
            first_piece = instance.poll_read(cx).map_err(|error| body_failure(error, context))?;
        }
        self.wants_rest_of_request = head.wants_rest_of_request();
        self.queued_bytes = head.fields.wire_bytes();
        context.note_response(head, request);
        client.write_head(head);
        if let Poll::Ready(piece) = first_piece {
            self.on_transfer(piece.into(), context, client);
        }
        Ok(())
    }

    fn on_transfer(
        &mut self,
        Transfer { mut piece, length }: Transfer,
        context: &mut RequestContext,
        client: &mut impl Downstream,
    ) {
        if piece.is_last {
            self.stage = Stage::Complete;
        }
        headers::filter_trailers(&mut piece, context);
        context.note_response_bytes(length);
        context.note_message(|| streams::is_comment(&piece.data));
        self.queued_bytes += length;
        client.write(piece);
    }
}

fn head_failure(error: UpstreamError, context: &RequestContext) -> Failure {
    match error {
        UpstreamError::NotConnected { was_refused } => Failure::NotConnected { was_refused },
        UpstreamError::NotProcessed => Failure::NotProcessed,
        UpstreamError::BadResponse(BadResponse(cause)) => context.upstream_failed(cause).into(),
    }
}

fn body_failure(error: ReadError, context: &RequestContext) -> Failure {
    let cause = match error {
        ReadError::Broken => "a broken connection",
        ReadError::Malformed(_) => "a body that is malformed or ends too soon",
    };
    context.upstream_failed(cause).into()
}
