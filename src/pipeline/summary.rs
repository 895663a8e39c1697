//! `CREATE SUMMARY`: which cells are kept, and what each holds.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use datafusion::arrow::datatypes::DataType;
use datafusion::common::Column;
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::utils::split_conjunction_owned;
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::sql::sqlparser::ast::Query;
use datafusion::sql::sqlparser::tokenizer::Span;

use super::options::Options;
use super::statement::DeclaredQuery;
use super::{Metadata, Problem, Source};
use crate::sql::{self, Aggregation, RowExpr, syntax};
use crate::summary::{Kind, Request, values, versions_in};
use crate::time::{Micros, Tilt};

/// Minutes for longer than topics are usually kept, and then hours, so that the index stays small.
const INDEX_TILT: &str = "1 minute for 35 days, 1 hour";

#[derive(Debug, Clone)]
pub struct Summary {
    pub name: String,
    pub source: Arc<Source>,
    pub tilt: Tilt,
    pub filters: Vec<Expr>,
    pub dimensions: Vec<(Expr, DataType)>,
    pub measures: Vec<Measure>,
    /// As written; an index or a sample has none.
    pub query: Option<Box<Query>>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Measure {
    pub kind: Kind,
    /// None counts rows.
    pub inputs: Vec<Expr>,
    pub input_types: Vec<DataType>,
    pub filters: Vec<Expr>,
}

impl Measure {
    /// The measure that keeps what `call` folds.
    pub fn of(call: &AggregateFunction, request: &Request, source: &Source) -> Result<Measure> {
        let mut inputs: Vec<_> = request.inputs.iter().map(|at| call.params.args[*at].clone()).collect();
        let input_type = |input| Ok(RowExpr::new(input, &source.schema)?.kind().clone());
        let mut input_types = inputs.iter().map(input_type).collect::<Result<_>>()?;
        if request.kind == Kind::count() && inputs[0].as_literal().is_some_and(|value| !value.is_null()) {
            (inputs, input_types) = (Vec::new(), vec![DataType::Null]);
        }
        let filters = call.params.filter.clone().map_or(Vec::new(), |filter| split_conjunction_owned(*filter));
        Ok(Measure { kind: request.kind.clone(), inputs, input_types, filters })
    }

    /// This measure over `from`, in the words of `to`.
    pub fn translated(&self, from: &Source, to: &Source) -> Option<Measure> {
        let translate = |exprs: &[Expr]| exprs.iter().map(|expr| from.translate(expr, to)).collect::<Option<_>>();
        Some(Measure { inputs: translate(&self.inputs)?, filters: translate(&self.filters)?, ..self.clone() })
    }

    pub fn expressions(&self) -> impl Iterator<Item = &Expr> {
        self.inputs.iter().chain(&self.filters)
    }
}

impl Summary {
    pub const FUNCTIONS: &str = "count, sum, min, max, avg, variance, stddev, first, last, min_by, max_by, corr, histogram, approx_distinct, approx_quantile, approx_top_k and the others in docs/summaries.md";

    pub(super) fn plan(
        declared: &DeclaredQuery,
        sources: &[Arc<Source>],
        problems: &mut Vec<Problem>,
    ) -> Option<Summary> {
        let (span, earlier_problems) = (declared.name.span, problems.len());
        let tilt = Options::new(&declared.options, &["tilt"], problems).get("tilt", str::parse);
        let tilt = tilt.unwrap_or_else(|| Tilt::DEFAULT.parse().expect("the default tilt is valid"));
        let tables = syntax::table_names(&declared.query);
        let Some(source) = sources.iter().find(|source| tables.contains(&source.name)) else {
            let names: Vec<_> = sources.iter().map(|source| source.name.as_str()).collect();
            let message = format!(
                "a summary selects FROM a source, and {} is none; the sources are: {}",
                tables.join(", "),
                names.join(", ")
            );
            problems.push(Problem::at(span, message));
            return None;
        };
        let plan = source.plan_query((*declared.query).clone(), span, problems)?;
        let aggregation = aggregation(&plan, &declared.query)
            .inspect_err(|error| problems.push(Problem::at(span, error.to_string())))
            .ok()?;

        let mut summary = Summary {
            name: syntax::name(&declared.name),
            source: source.clone(),
            tilt,
            filters: aggregation.filters,
            dimensions: Vec::new(),
            measures: Vec::new(),
            query: Some(declared.query.clone()),
        };
        for group in aggregation.groups {
            problems.extend(summary.add_dimension(group).err().map(|error| Problem::at(span, error.to_string())));
        }
        for call in &aggregation.calls {
            let place = || place_of(call, &declared.query).unwrap_or(span);
            problems.extend(summary.add_measure(call).err().map(|error| Problem::at(place(), error.to_string())));
        }
        for filter in summary.filters.iter().chain(summary.measures.iter().flat_map(|measure| &measure.filters)) {
            let message = |error| format!("a summary's filter may use only its own row: {error}");
            problems.extend(RowExpr::new(filter, &source.schema).err().map(|error| Problem::at(span, message(error))));
        }
        (problems.len() == earlier_problems).then_some(summary)
    }

    /// For a stream's aggregate. It has no dimension or measure yet.
    pub(super) fn of_stream(name: &str, source: &Arc<Source>, filters: Vec<Expr>) -> Result<Summary> {
        for filter in &filters {
            RowExpr::new(filter, &source.schema).context("a stream's filter may use only its own row")?;
        }
        Ok(Summary { name: name.to_owned(), filters, measures: Vec::new(), ..Summary::index(source) })
    }

    /// Gives its position.
    pub(super) fn add_dimension(&mut self, group: Expr) -> Result<usize> {
        ensure!(
            !matches!(group, Expr::GroupingSet(_)),
            "group a summary by plain columns; queries can then use ROLLUP and CUBE on them"
        );
        let kind = RowExpr::new(&group, &self.source.schema)?.kind().clone();
        ensure!(
            values::is_plain(&kind),
            "a summary cannot be grouped by {}, which is a {kind}; group by its parts",
            sql::display(&group)
        );
        Ok(position_in(&mut self.dimensions, (group, kind)))
    }

    /// Gives its position, and what `call` reads from it.
    pub(super) fn add_measure(&mut self, call: &AggregateFunction) -> Result<(usize, Request)> {
        let (name, argument) = (call.func.name(), call.params.args.first().map(sql::display).unwrap_or_default());
        ensure!(
            !call.params.distinct,
            "{name}(DISTINCT {argument}) has no bound on its state; use approx_distinct({argument}), or group by {argument}"
        );
        let request = self.source.request(call)?.with_context(|| match name {
            "median" | "percentile_cont" => {
                format!("{name} has no bound on its state; use approx_quantile({argument}, 0.5)")
            }
            "min" | "max" => format!("a summary cannot keep {name}({argument}), whose values are not plain"),
            _ => format!("a summary cannot keep {name}; it keeps {}", Summary::FUNCTIONS),
        })?;
        let measure = Measure::of(call, &request, &self.source)?;
        Ok((position_in(&mut self.measures, measure), request))
    }

    /// A source's index: for each bucket, how many events it has and their lowest and highest offset.
    pub(super) fn index(source: &Arc<Source>) -> Summary {
        let offset = vec![Expr::Column(Column::new_unqualified(Metadata::Offset.name()))];
        let extreme = |greatest| (Kind::extreme(&DataType::Int64, greatest), offset.clone());
        let measures = [(Kind::count(), Vec::new()), extreme(false), extreme(true)].map(|(kind, inputs)| Measure {
            kind,
            inputs,
            input_types: vec![DataType::Int64],
            filters: Vec::new(),
        });
        Summary {
            name: source.name.clone(),
            source: source.clone(),
            tilt: INDEX_TILT.parse().expect("the index's tilt is valid"),
            filters: Vec::new(),
            dimensions: Vec::new(),
            measures: measures.into(),
            query: None,
        }
    }

    pub fn is_index(&self) -> bool {
        self.query.is_none() && self.sampler().is_none()
    }

    /// This summary in the words of another source, if that has the same events and all that it needs.
    pub fn on(&self, source: &Arc<Source>) -> Option<Summary> {
        let translate = |expr: &Expr| self.source.translate(expr, source);
        self.source.has_same_events(source).then_some(())?;
        Some(Summary {
            name: self.name.clone(),
            source: source.clone(),
            tilt: self.tilt.clone(),
            filters: self.filters.iter().map(translate).collect::<Option<_>>()?,
            dimensions: self
                .dimensions
                .iter()
                .map(|(expr, kind)| Some((translate(expr)?, kind.clone())))
                .collect::<Option<_>>()?,
            measures: self
                .measures
                .iter()
                .map(|measure| measure.translated(&self.source, source))
                .collect::<Option<_>>()?,
            query: self.query.clone(),
        })
    }

    /// Whether both would make the same cells from the same log.
    pub fn means_the_same(&self, other: &Summary) -> bool {
        self.on(&other.source).is_some_and(|ours| {
            ours.is_index() == other.is_index()
                && (ours.tilt, ours.dimensions, ours.measures)
                    == (other.tilt.clone(), other.dimensions.clone(), other.measures.clone())
                && ours.filters.len() == other.filters.len()
                && ours.filters.iter().all(|filter| other.filters.contains(filter))
        })
    }

    /// The first boundary of the coarsest level from `time` on.
    pub fn first_whole_bucket(&self, time: Micros) -> Micros {
        let coarsest = self.tilt.levels()[self.tilt.levels().len() - 1].width;
        if time == Micros::MIN { time } else { coarsest.bucket(time - 1, self.source.spelling.zone).end }
    }

    /// What a reader of its stored cells depends on, in words that do not change between releases.
    pub fn shape(&self) -> String {
        let dimensions = self.dimensions.iter().map(|(_, kind)| values::stored_as(kind));
        let measures = self.measures.iter().map(|measure| {
            format!(
                "{:?} {}",
                measure.kind,
                Vec::from_iter(measure.input_types.iter().map(values::stored_as)).join(" and ")
            )
        });
        let sampled = self.sampled_columns().into_iter().map(|field| values::stored_as(field.data_type()));
        dimensions.chain(measures).chain(sampled).collect::<Vec<_>>().join(", ")
    }

    /// As it was when its cells had this `shape`, which may name other versions of a program's own summaries.
    pub fn as_stored(&self, shape: &str) -> Option<Summary> {
        let (mut stored, mut versions) = (self.clone(), versions_in(shape));
        for measure in stored.measures.iter_mut().filter(|measure| measure.kind.version().is_some()) {
            measure.kind = measure.kind.clone().outdated(versions.next()?);
        }
        (stored.shape() == shape).then_some(stored)
    }

    /// Every expression that is evaluated on the source's rows.
    pub fn expressions(&self) -> impl Iterator<Item = &Expr> {
        let of_measures = self.measures.iter().flat_map(Measure::expressions);
        self.filters.iter().chain(self.dimensions.iter().map(|(expr, _)| expr)).chain(of_measures)
    }
}

/// It is added unless it is there.
fn position_in<T: PartialEq>(known: &mut Vec<T>, item: T) -> usize {
    known.iter().position(|own| *own == item).unwrap_or_else(|| {
        known.push(item);
        known.len() - 1
    })
}

fn aggregation(plan: &LogicalPlan, query: &Query) -> Result<Aggregation> {
    let has_having = query.body.as_select().is_some_and(|select| select.having.is_some());
    match plan {
        LogicalPlan::Projection(projection) => aggregation(&projection.input, query),
        LogicalPlan::Aggregate(aggregate) if !has_having => {
            Aggregation::of(aggregate).context("a summary aggregates one source, without joins or a second aggregate")
        }
        _ if Aggregation::selected(plan).is_some() => {
            bail!("a summary needs an aggregate, such as count(*), or a GROUP BY")
        }
        _ => bail!(
            "a summary is SELECT … FROM source [WHERE …] [GROUP BY …]; put HAVING, ORDER BY, LIMIT and windows in queries"
        ),
    }
}

/// Where a planned call was written.
fn place_of(call: &AggregateFunction, query: &Query) -> Option<Span> {
    let is_it =
        |written: &syntax::Call| written.name == call.func.name() && written.is_distinct == call.params.distinct;
    syntax::calls(query).into_iter().find(is_it).map(|written| written.span)
}
