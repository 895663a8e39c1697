//! Our scalar functions.

use std::sync::Arc;

use datafusion::arrow::array::{Array, AsArray, TimestampMicrosecondArray};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Int32Type, Int64Type, TimeUnit, TimestampMicrosecondType};
use datafusion::common::{exec_datafusion_err, exec_err, plan_err};
use datafusion::error::Result;
use datafusion::logical_expr::{ColumnarValue, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility};

use super::external;
use crate::summary::sample;
use crate::time::{EVENT_TIMES, Tilt, Zone};

#[derive(Debug, PartialEq, Eq, Hash)]
enum Own {
    /// `time_bucket('15 minutes', time)`: the start of its bucket, as a tilt has it.
    TimeBucket,
    /// Takes the partition, the offset, the weight or else NULL, and the columns.
    SampleRow,
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Function(Own, Signature);

pub fn time_bucket() -> Arc<ScalarUDF> {
    Arc::new(ScalarUDF::new_from_impl(Function(Own::TimeBucket, Signature::any(2, Volatility::Immutable))))
}

pub fn sample_row() -> ScalarUDF {
    ScalarUDF::new_from_impl(Function(Own::SampleRow, Signature::variadic_any(Volatility::Immutable)))
}

impl ScalarUDFImpl for Function {
    fn name(&self) -> &str {
        if self.0 == Own::TimeBucket { "time_bucket" } else { "sample row" }
    }

    fn signature(&self) -> &Signature {
        &self.1
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        match (&self.0, arguments) {
            (Own::SampleRow, _) => Ok(DataType::Binary),
            (_, [width, DataType::Timestamp(_, zone)]) if width.is_string() => {
                Ok(DataType::Timestamp(TimeUnit::Microsecond, zone.clone()))
            }
            _ => plan_err!("time_bucket takes a text and a time, as in time_bucket('15 minutes', ts)"),
        }
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let column = |at: usize| call.args[at].to_array(call.number_rows);
        if self.0 == Own::SampleRow {
            let columns = (0..call.args.len()).map(column).collect::<Result<Vec<_>>>()?;
            let (partitions, offsets) =
                (columns[0].as_primitive::<Int32Type>(), columns[1].as_primitive::<Int64Type>());
            let weights = Some(&columns[2]).filter(|weights| !weights.data_type().is_null());
            let rows = sample::rows_to_sample(partitions.values(), offsets.values(), weights, &columns[3..]);
            return Ok(ColumnarValue::Array(Arc::new(rows.map_err(external)?)));
        }
        let ColumnarValue::Scalar(width) = &call.args[0] else {
            return exec_err!("time_bucket needs a constant width");
        };
        let tilt: Tilt = width.try_as_str().flatten().unwrap_or_default().parse().map_err(external)?;
        let (times, width) = (cast(&column(1)?, call.return_type())?, tilt.levels()[0].width);
        let times = times.as_primitive::<TimestampMicrosecondType>();
        let zone: Zone = times.timezone().unwrap_or("UTC").parse().map_err(|error| exec_datafusion_err!("{error}"))?;
        let mut bucket = 0..0;
        let start = |time: Option<i64>| {
            let time = time.filter(|time| EVENT_TIMES.contains(time))?;
            if !bucket.contains(&time) {
                bucket = width.bucket(time, zone);
            }
            Some(bucket.start)
        };
        let starts: TimestampMicrosecondArray = times.iter().map(start).collect();
        Ok(ColumnarValue::Array(Arc::new(starts.with_data_type(call.return_type().clone()))))
    }
}
