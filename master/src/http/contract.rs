//! A route's *contract* lists the parameters, headers and body that it takes. A request that holds
//! anything else is refused before its handler runs, so no part of a request is silently ignored.
//!
//! The contracts are derived from the OpenAPI description, which is generated from the handlers. So a
//! parameter, or a header that changes a request's meaning, reaches a handler only if that handler
//! declares it. The status page and the backup route have no description, and supply their own.

use std::collections::HashMap;
use std::mem;
use std::sync::LazyLock;

use axum::body::{Body, HttpBody};
use axum::http::header::CONTENT_TYPE;
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method};
use axum::response::{IntoResponse, Response};
use itertools::Itertools;
use raftstore_api::Code;
use utoipa::openapi::path::{Operation, ParameterIn};
use utoipa::openapi::{RefOr, Required};

use super::admin::{self, Unused};
use super::catalogue::operations;
use super::gate::RequestContext;
use super::parameters::{BadParameter, Parameter, Parameters};
use super::{ApiError, access, backup, body, data, headers, page, probes};
use crate::base::deadline::Deadline;
use crate::service::admin::Failure;

const MAX_FORM_BYTES: usize = 64 << 10;
const MAX_PARAMETERS: usize = 256;

/// The contract for each method of each path. The key is the path as the router matches it.
static CONTRACTS: LazyLock<HashMap<String, Vec<(Method, Contract)>>> = LazyLock::new(|| {
    let described = [
        (admin::routes(), Dialect::CubeFs),
        (data::routes().merge(probes::routes()), Dialect::Native),
    ];
    let mut contracts = Vec::new();
    for (routes, dialect) in described {
        for (path, item) in routes.into_openapi().paths.paths {
            contracts.extend(operations(&item).map(|(method, operation)| {
                (path.clone(), (method, Contract::described(&path, operation, dialect)))
            }));
        }
    }
    let undescribed = page::contracts().chain([backup::contract()]);
    contracts.extend(undescribed.map(|(method, path, it)| (path.to_owned(), (method, it))));
    contracts.into_iter().into_group_map()
});

/// The conventions that a route follows: our own, or those of CubeFS's admin API.
#[derive(Clone, Copy, Default, PartialEq)]
enum Dialect {
    /// Parameters go in the query, and a refusal has an HTTP status.
    #[default]
    Native,
    /// Parameters may go in a form too, and a refusal comes in CubeFS's envelope.
    CubeFs,
}

/// What one method of one path takes. The default contract takes nothing but credentials.
#[derive(Default)]
pub(super) struct Contract {
    dialect: Dialect,
    /// All the parameters that the handler declares.
    parameters: Vec<String>,
    /// The parameters that must be given.
    required: Vec<String>,
    /// CubeFS's parameters that are accepted though the handler does not read them.
    unused: Vec<Unused>,
    /// The headers that the handler declares.
    headers: Vec<String>,
    /// Whether the handler reads the body itself, whatever its `Content-Type`.
    has_body: bool,
}

impl Contract {
    /// Finds the contract for a request. There is none if the router is going to refuse the path or
    /// the method, or if the route is for other nodes.
    pub(super) fn of(method: &Method, pattern: &str) -> Option<&'static Self> {
        let method = if method == Method::HEAD { &Method::GET } else { method };
        CONTRACTS.get(pattern)?.iter().find(|(own, _)| own == method).map(|(_, contract)| contract)
    }

    /// A contract that takes one parameter, and requires it.
    pub(super) fn with_parameter(name: &str) -> Self {
        Self {
            parameters: vec![name.to_owned()],
            required: vec![name.to_owned()],
            ..Self::default()
        }
    }

    pub(super) fn with_body() -> Self {
        Self { has_body: true, ..Self::default() }
    }

    /// Derives a contract from a route's OpenAPI operation.
    fn described(path: &str, operation: &Operation, dialect: Dialect) -> Self {
        let names = |place: ParameterIn, only_required: bool| {
            let declared =
                operation.parameters.iter().flatten().filter_map(|parameter| match parameter {
                    RefOr::T(it) if it.parameter_in == place => Some(it),
                    _ => None,
                });
            let wanted = declared.filter(|it| !only_required || it.required == Required::True);
            wanted.map(|it| it.name.clone()).collect()
        };
        Self {
            dialect,
            parameters: names(ParameterIn::Query, false),
            required: names(ParameterIn::Query, true),
            unused: Unused::of(path),
            headers: names(ParameterIn::Header, false),
            has_body: operation.request_body.is_some(),
        }
    }

    /// Checks the whole request against the contract. Unless the handler reads the body, this
    /// consumes it, and adds the fields of a form in it to the parameters.
    pub(super) async fn accept(
        &self,
        head: &Parts,
        body: &mut Body,
        RequestContext { parameters, deadline, bodies, .. }: &mut RequestContext,
    ) -> Result<(), Response> {
        headers::check_encoding(&head.headers).map_err(ApiError::into_response)?;
        headers::check(&head.headers, &self.headers).map_err(|problem| self.refuse(problem))?;
        if !self.has_body && !body.is_end_stream() {
            let deadline = deadline.unwrap_or_else(Deadline::standard);
            let (headers, body) = (&head.headers, mem::take(body));
            let read = body::read(headers, body, "body", MAX_FORM_BYTES, bodies, deadline);
            let body = Box::pin(read).await.map_err(ApiError::into_response)?;
            let form = self.form(headers, body.bytes()).map_err(|problem| self.refuse(problem))?;
            parameters.extend(form);
        }
        if parameters.all().len() > MAX_PARAMETERS {
            return Err(self.refuse(format!("a request may have {MAX_PARAMETERS} parameters")));
        }
        let mut each = parameters.all().iter();
        each.try_for_each(|it| self.check(it, parameters))
            .map_err(|problem| self.refuse(problem))?;
        let missing = self.required.iter().find(|name| parameters.text(name).is_none());
        missing.map_or(Ok(()), |name| Err(self.refuse(BadParameter::missing(name))))
    }

    /// Returns the form in a body that no handler reads, or the reason why the body is refused.
    fn form<'a>(&self, headers: &HeaderMap, body: &'a [u8]) -> Result<&'a [u8], &'static str> {
        let is_form = headers.get(CONTENT_TYPE).is_none_or(|kind| {
            let kind = kind.as_bytes().split(|&byte| byte == b';').next().unwrap_or_default();
            kind.trim_ascii().eq_ignore_ascii_case(b"application/x-www-form-urlencoded")
        });
        match (body.trim_ascii(), self.dialect) {
            // JSON clients post these when they have no parameters to send.
            (b"" | b"{}" | b"null", _) => Ok(b""),
            (form, Dialect::CubeFs) if is_form => Ok(form),
            (_, Dialect::CubeFs) => Err(
                "the body must be a form of type application/x-www-form-urlencoded, or the parameters must be in the query",
            ),
            (_, Dialect::Native) => Err("the route takes no body: its parameters go in the query"),
        }
    }

    /// Checks that one parameter is known and well formed, and that its repeats in `all` agree with it.
    fn check(&self, parameter: &Parameter, all: &Parameters) -> Result<(), BadParameter> {
        let Parameter { name, value, flaw } = parameter;
        let unused = self.unused.iter().find(|unused| unused.name == name);
        let is_known = self.parameters.contains(name) || name == access::TOKEN_PARAMETER;
        let problem = match (flaw, unused) {
            (_, None) if !is_known && self.parameters.is_empty() => {
                "the route takes no parameters".to_owned()
            }
            (_, None) if !is_known => {
                format!("the route does not take it, and takes {}", self.parameters.join(", "))
            }
            (Some(flaw), _) => (*flaw).to_owned(),
            _ if value.is_empty() => return Ok(()),
            _ if all.text(name) != Some(value) => {
                "it is given twice, with different values".to_owned()
            }
            (_, Some(unused)) => return unused.check(value),
            (_, None) => return Ok(()),
        };
        Err(BadParameter::new(name, problem))
    }

    /// Builds a refusal in the route's dialect.
    fn refuse(&self, problem: impl ToString) -> Response {
        match self.dialect {
            Dialect::Native => ApiError::bad_request(problem).into_response(),
            Dialect::CubeFs => Failure::new(Code::BadParameter, problem).into_response(),
        }
    }
}
