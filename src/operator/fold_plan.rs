//! A build, compiled once for all partitions.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use datafusion::logical_expr::Expr;

use super::events::NamedExpr;
use crate::pipeline::Summary;
use crate::sql;
use crate::store::BuildId;

#[derive(Debug)]
pub struct FoldPlan {
    pub build: BuildId,
    pub summary: Arc<Summary>,
    /// Whether it counts towards a record's outcome, as retired builds and branches do not.
    pub is_current: bool,
    pub(super) filters: Vec<NamedExpr>,
    pub(super) dimensions: Vec<NamedExpr>,
    pub(super) inputs: Vec<Input>,
    /// For each column and expression that the build uses, the measures that a bad value of it
    /// touches. `None` stands for all, when it is a filter or a dimension.
    touched: HashMap<String, Option<Vec<usize>>>,
}

/// What some measures fold: it is evaluated once for all of them.
#[derive(Debug)]
pub(super) struct Input {
    pub value: Option<NamedExpr>,
    pub filters: Vec<NamedExpr>,
    pub measures: Vec<usize>,
}

impl FoldPlan {
    pub fn new(build: BuildId, summary: Arc<Summary>, is_current: bool) -> Result<FoldPlan> {
        let compile = |expr: &Expr| NamedExpr::new(expr, &summary.source);
        let compile_all = |exprs: &[Expr]| exprs.iter().map(compile).collect::<Result<Vec<_>>>();
        let names = |expr: &Expr| summary.source.columns_behind(expr).into_iter().chain([sql::display(expr)]);
        let (mut inputs, mut touched) = (Vec::<Input>::new(), HashMap::<_, Option<Vec<_>>>::new());
        for (number, measure) in summary.measures.iter().enumerate() {
            let is_shared = |input: &&mut Input| {
                let first = &summary.measures[input.measures[0]];
                (&first.input, &first.filters) == (&measure.input, &measure.filters)
            };
            if let Some(input) = inputs.iter_mut().find(is_shared) {
                input.measures.push(number);
            } else {
                let value = measure.input.as_ref().map(compile).transpose()?;
                inputs.push(Input { value, filters: compile_all(&measure.filters)?, measures: vec![number] });
            }
            for name in measure.input.iter().chain(&measure.filters).flat_map(names) {
                touched.entry(name).or_default().get_or_insert_default().push(number);
            }
        }
        let grouping = summary.filters.iter().chain(summary.dimensions.iter().map(|(expr, _)| expr));
        touched.extend(grouping.flat_map(names).map(|name| (name, None)));
        let dimensions = summary.dimensions.iter().map(|(expr, _)| compile(expr)).collect::<Result<_>>()?;
        Ok(FoldPlan {
            build,
            is_current,
            filters: compile_all(&summary.filters)?,
            dimensions,
            inputs,
            touched,
            summary,
        })
    }

    /// The measures that a bad value of `field` touches, if the build uses it or what it is part of.
    pub(super) fn touched_by(&self, field: &str) -> Option<&Option<Vec<usize>>> {
        self.touched.get(field.split('.').next()?).or_else(|| self.touched.get(field))
    }
}
