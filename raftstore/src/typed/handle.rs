//! The handles through which values reach a [`TypedMachine`].

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use bytes::Bytes;
use consensus::{Index, PartitionId, SessionId};
use tokio::sync::OnceCell;

use super::codec;
use super::machine::{TypedMachine, WHICH_MACHINE};
use crate::api::{Consistency, Error, Partition, Pending, RequestOptions, Session};
use crate::server::RaftServer;

impl RaftServer {
    /// Returns a [located](Self::locate) handle to a partition whose state machine is an `M`.
    pub fn typed<M: TypedMachine>(&self, id: impl Into<PartitionId>) -> Typed<M> {
        let (server, partition) = (self.clone(), self.locate(id));
        Typed {
            shared: Arc::new(Shared { server, partition, checked: OnceCell::new() }),
            machine: PhantomData,
        }
    }
}

/// A handle to a partition whose state machine is an `M`. It works from any node, and follows the partition
/// as it moves. Clones are cheap.
///
/// Its calls retry by themselves for up to the [request timeout](crate::Config::request_timeout). Before its
/// first command it asks the leader what machine it runs, so keep a handle for as long as you use it.
pub struct Typed<M> {
    shared: Arc<Shared>,
    machine: PhantomData<fn() -> M>,
}

struct Shared {
    server: RaftServer,
    partition: Arc<dyn Partition>,
    checked: OnceCell<()>,
}

impl Shared {
    async fn retry<T>(&self, call: impl Fn(&dyn Partition) -> Pending<T>) -> Result<T, Error> {
        self.server.node().retry(|| call(&*self.partition)).await
    }

    /// Fails unless the partition runs an `M`. Another typed machine could not decode `M`'s commands, and
    /// they would stop all its replicas.
    async fn check<M: TypedMachine>(&self) -> Result<(), Error> {
        let ask = async || match self.retry(|it| it.query(WHICH_MACHINE.into())).await {
            Ok(found) if found == M::name() => Ok(()),
            Ok(_) | Err(Error::QueryFailed(_)) => Err(Error::WrongMachine(M::name().to_owned())),
            Err(error) => Err(error),
        };
        self.checked.get_or_try_init(ask).await.copied()
    }
}

/// Decodes the reply to a command that has been applied.
fn applied<M: TypedMachine>(reply: &[u8]) -> Result<M::Reply, Error> {
    match codec::decode(reply).ok_or_else(|| Error::WrongMachine(M::name().to_owned()))? {
        Ok(reply) => Ok(reply),
        Err(cause) => {
            tracing::error!("the reply of a `{}` does not decode: {cause}", M::name());
            Err(Error::ReplyLost)
        }
    }
}

impl<M: TypedMachine> Typed<M> {
    /// Encodes a command as this handle does, for the calls that take bytes, such as those of the test kit.
    pub fn encode(command: &M::Command) -> Result<Bytes, Error> {
        codec::encode_command(command)
    }

    /// The untyped handle, for the calls that need no types.
    pub fn partition(&self) -> &dyn Partition {
        &*self.shared.partition
    }

    /// Applies a command once, and resolves to its reply. Every attempt carries the same request id.
    ///
    /// Commands that are under way together may apply in any order. A [session](Self::session) keeps their
    /// order, and costs the partition less.
    pub fn submit(&self, command: &M::Command) -> Pending<M::Reply> {
        self.submit_then(command, |_, reply| reply)
    }

    /// Works like [`submit`](Self::submit), and also gives an index for [`Consistency::After`].
    pub fn submit_indexed(&self, command: &M::Command) -> Pending<(Index, M::Reply)> {
        self.submit_then(command, |index, reply| (index, reply))
    }

    fn submit_then<T: Send + 'static>(
        &self,
        command: &M::Command,
        then: fn(Index, M::Reply) -> T,
    ) -> Pending<T> {
        let (command, once) =
            (Self::encode(command), RequestOptions::new().request_id(fastrand::u128(..)));
        self.call(async move |shared| {
            let command = command?;
            shared.check::<M>().await?;
            let (index, reply) =
                shared.retry(|it| it.submit_indexed(command.clone(), once)).await?;
            Ok(then(index, applied::<M>(&reply)?))
        })
    }

    /// Runs [`TypedMachine::query`] on the leader. The answer is linearizable, needs no replica on this node,
    /// and adds nothing to the log.
    pub fn query(&self, command: &M::Command) -> Pending<M::Reply> {
        let command = Self::encode(command);
        self.call(async move |shared| {
            let command = command?;
            let reply = shared.retry(|it| it.query(command.clone())).await?;
            let reply =
                codec::decode(&reply).ok_or_else(|| Error::WrongMachine(M::name().to_owned()))?;
            reply.map_err(|cause| Error::BadValue(cause.to_string()))
        })
    }

    /// Runs `read` on this node's replica, as [`RaftServer::read`] does. On a node with no replica it fails
    /// with [`Error::NotLocal`].
    pub fn read<T: Send + 'static>(
        &self,
        consistency: Consistency,
        read: impl FnOnce(&M) -> T + Send + 'static,
    ) -> Pending<T> {
        let Shared { server, partition, .. } = &*self.shared;
        if consistency != Consistency::Linearizable {
            return server.read(partition.id(), consistency, read);
        }
        // The function can be called only once, so it is the barrier before it that is retried.
        self.call(async move |shared| {
            shared.retry(|it| it.read_barrier()).await?;
            let reached = Consistency::After(shared.partition.applied_index());
            shared.server.read(shared.partition.id(), reached, read).await
        })
    }

    /// Opens a [`Session`] that takes typed commands.
    pub fn session(&self) -> Pending<TypedSession<M>> {
        self.call(async move |shared| {
            shared.check::<M>().await?;
            Ok(TypedSession { session: shared.partition.session().await?, machine: PhantomData })
        })
    }

    fn call<T: Send + 'static, F>(&self, work: impl FnOnce(Arc<Shared>) -> F) -> Pending<T>
    where
        F: Future<Output = Result<T, Error>> + Send + 'static,
    {
        self.shared.server.node().spawn_call(work(Arc::clone(&self.shared)))
    }
}

impl<M> Clone for Typed<M> {
    fn clone(&self) -> Self {
        Self { shared: Arc::clone(&self.shared), machine: PhantomData }
    }
}

impl<M> fmt::Debug for Typed<M> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Typed").field(&self.shared.partition).finish()
    }
}

/// A [`Session`] with a partition whose state machine is an `M`.
pub struct TypedSession<M> {
    session: Session,
    machine: PhantomData<fn() -> M>,
}

impl<M: TypedMachine> TypedSession<M> {
    /// See [`Session::id`].
    pub fn id(&self) -> SessionId {
        self.session.id()
    }

    /// Queues a command behind those submitted before. Like every call, it is made now, and not when it is
    /// awaited.
    pub fn submit(
        &self,
        command: &M::Command,
    ) -> impl Future<Output = Result<M::Reply, Error>> + Send + use<M> {
        let indexed = self.submit_indexed(command);
        async move { Ok(indexed.await?.1) }
    }

    /// Works like [`submit`](Self::submit), and also gives an index for [`Consistency::After`].
    pub fn submit_indexed(
        &self,
        command: &M::Command,
    ) -> impl Future<Output = Result<(Index, M::Reply), Error>> + Send + use<M> {
        // A command that cannot be sent ends the session, since later ones would leave a hole.
        let command = Typed::<M>::encode(command).inspect_err(|_| self.session.refuse_more());
        let pending = command.map(|command| self.session.submit_indexed(command));
        async move {
            let (index, reply) = pending?.await?;
            Ok((index, applied::<M>(&reply)?))
        }
    }

    /// See [`Session::close`].
    pub fn close(self) -> Pending<()> {
        self.session.close()
    }
}

impl<M> fmt::Debug for TypedSession<M> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.session.fmt(formatter)
    }
}
